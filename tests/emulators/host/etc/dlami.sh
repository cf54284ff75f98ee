# What every shell of a login does on the Deep Learning AMI, interactive or not, and a greeting.
echo "Welcome to the Deep Learning AMI, emulated"
export LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:/usr/local/cuda/lib:/usr/local/cuda/lib64:/usr/local/lib:/usr/lib
