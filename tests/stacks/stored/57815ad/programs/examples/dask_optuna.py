"""An Optuna search on a Dask cluster. Set GPUPOOL_CLOUD to aws, gcp or local."""

import optuna

import gpupool as gp


def objective(x):
    return (x - 2) ** 2


if __name__ == "__main__":
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    with gp.Cluster(n_workers=2, worker_gpu=1, worker_options={"nthreads": 1}) as cluster:
        client = cluster.get_client()
        print("Dashboard:", cluster.dashboard_link)
        for _ in range(15):
            trials = [study.ask() for _ in range(2)]
            scores = client.gather(client.map(objective, [trial.suggest_float("x", -10, 10) for trial in trials]))
            for trial, score in zip(trials, scores, strict=True):
                study.tell(trial, score)
    print(f"Best x: {study.best_params['x']:.0f}")
