encryptionsalt: v1:et7Bf13eW9c=:v1:fO+6pOLiqJNDUEXr:T9aOpHmvF0IFB+T/Dm7smP/nEpTxxw==
