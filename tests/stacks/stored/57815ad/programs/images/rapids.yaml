# RAPIDS from its makers' container. Functions need the caller's Python to be 3.12 too; scripts do not.
container: rapidsai/base:25.10-cuda12-py3.12
python: "3.12"
