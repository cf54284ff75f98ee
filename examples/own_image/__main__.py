"""A baked image inside a Pulumi program of your own. `image.image_id` can be the `ami` of any of its instances."""

import pulumi

import gpupool as gp
from gpupool.clouds import BakedImage

pool = gp.PoolSpec(cloud="aws", gpu="l4", regions=["us-east-2", "us-west-2"], image={"pip": ["tabulate"]})
image = BakedImage("tables", pool)
pulumi.export("image_name", image.image_name)
pulumi.export("image_id", image.image_id)
pulumi.export("image_ids", image.image_ids)
pulumi.export("disk_gb", image.disk_gb)
pulumi.export("python", image.python)
