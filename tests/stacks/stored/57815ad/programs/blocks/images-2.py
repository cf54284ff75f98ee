import gpupool as gp

gp.create_software_environment("tables", pip=["tabulate"])
assert gp.PoolSpec(image="tables").image.pip == ["tabulate"]
