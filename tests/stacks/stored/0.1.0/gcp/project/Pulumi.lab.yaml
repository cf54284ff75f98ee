encryptionsalt: v1:MM9l17fwSeI=:v1:yMt2w0u8HHJbbznG:aZKqw/ilxzmSdumySwk4HrLwXduHrA==
