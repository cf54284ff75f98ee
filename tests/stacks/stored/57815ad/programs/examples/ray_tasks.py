"""A Ray cluster for the length of one call."""

import gpupool as gp


@gp.ray_launch(gpus=2)
def squares(numbers):
    import ray

    square = ray.remote(num_gpus=1)(lambda number: number * number)
    return ray.get([square.remote(number) for number in numbers])


if __name__ == "__main__":
    print(squares.distributed(range(5)))
