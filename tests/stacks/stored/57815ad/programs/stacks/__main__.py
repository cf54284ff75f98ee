"""The Pulumi program: the stack NAME is the definition NAME.yaml, beside this file."""

from gpupool.stack.program import main

main()
