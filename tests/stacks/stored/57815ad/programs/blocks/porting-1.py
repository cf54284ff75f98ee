import gpupool as gp

with gp.Cluster(n_workers=1, worker_gpu=1, cloud="local") as cluster:
    assert cluster.get_client().submit(abs, -1).result() == 1
