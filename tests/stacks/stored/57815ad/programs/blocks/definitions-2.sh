gpupool init             # Pulumi.yaml, stacks/ and images/ in this folder
gpupool plan local       # with --offline it needs no engine and no account
gpupool up local --yes
gpupool status local
gpupool down local --yes
