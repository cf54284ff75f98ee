encryptionsalt: v1:rkcL3+Vif1I=:v1:0m59kU9A3N7VDoR6:kNabBmVpNpCXgSAb/bLlm8IhJ4R52g==
