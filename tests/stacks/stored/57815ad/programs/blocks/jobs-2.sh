gpupool up local --yes
gpupool run local --gpus 2 -- train.py --lr 0.1   # an unchanged torchrun script; also -m MODULE, or a program
gpupool run local --detach -- train.py
gpupool logs local -f                             # the latest job, or name one
gpupool jobs local
gpupool fetch local
gpupool report local
gpupool ssh local -- hostname
gpupool down local --yes
