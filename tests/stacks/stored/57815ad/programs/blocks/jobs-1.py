import gpupool as gp


@gp.distributed(gpus=2)
def train(lr):
    return lr * gp.runtime.get_global_rank()


with gp.Stack("stacks/local.yaml") as runner:
    assert train.distributed(0.5) == [0, 0.5]  # one result a rank; Ctrl-C cancels
    job = train.submit(2)  # it goes on if this process ends
    assert runner.job(job.id).result() == [0, 2]
    assert train.options(gpus=1).map([1, 2, 3]) == [[0], [0], [0]]
