"""What moto's AMIs lack: unique names, the size of their disks, a time of being made, and their snapshots' end."""

import re

from tests.emulators.aws_ec2 import Refusal, reply

SNAPSHOT_BYTES = 12 << 30


class Images:
    def __init__(self, backend, on_capture):
        self.backend, self.on_capture = backend, on_capture
        self.made = {}
        """Each AMI that a request made, with its region, by id."""
        self.snapshots = set()
        self.first_state = "available"
        """What a new AMI is, until `finish`."""
        self._disk_gb = {}

    def handles(self, action):
        return action in ("CreateImage", "CopyImage", "DeregisterImage", "DescribeImages", "DescribeSnapshots")

    def listing(self):
        yield from (f"images/{region}/{image.name}" for region, image in self.made.values())
        yield from self.snapshots

    def finish(self, state="available"):
        for _, image in self.made.values():
            if image.state == "pending":
                image.state = state

    def check_launch(self, region, fields):
        """Refuse an image of another region, one that is not ready, and a disk that is too small for it."""
        name = fields["ImageId"]
        if name not in self.backend(region).amis:
            raise Refusal("InvalidAMIID.NotFound", f"The image id '[{name}]' does not exist")
        if self.backend(region).amis[name].state != "available":
            raise Refusal("InvalidAMIID.Unavailable", f"The image {name} is not available")
        if int(fields.get("BlockDeviceMapping.1.Ebs.VolumeSize", 8)) < self._disk_gb.get(name, 0):
            raise Refusal("InvalidBlockDeviceMapping", "The volume is smaller than its snapshot")

    def _add(self, region, fields, forward, disk_gb):
        if any(where == region and image.name == fields["Name"] for where, image in self.made.values()):
            raise Refusal("InvalidAMIName.Duplicate", f"AMI name {fields['Name']} is already in use")
        response = forward()
        image = self.backend(region).amis[re.search(rb"<imageId>(.*?)<", response.data)[1].decode()]
        image.state = self.first_state
        self.made[image.id] = region, image
        self.snapshots.add(image.ebs_snapshot.id)
        self._disk_gb[image.id] = disk_gb
        return response

    def CreateImage(self, region, fields, forward):
        instance = self.backend(region).get_instance(fields["InstanceId"])
        if instance.state not in ("running", "stopped"):
            raise Refusal("IncorrectInstanceState", f"The instance is {instance.state}")
        assert fields.get("NoReboot") == "true", "The emulated hosts cannot reboot"
        (device,) = instance.block_device_mapping.values()
        response = self._add(region, fields, forward, self.backend(region).get_volume(device.volume_id).size)
        self.on_capture(instance.id, fields["Name"])
        return response

    def CopyImage(self, region, fields, forward):
        return self._add(region, fields, forward, self._disk_gb[fields["SourceImageId"]])

    def DeregisterImage(self, region, fields, forward):
        response = forward()
        if response.status_code != 200:
            return response
        _, image = self.made.pop(fields["ImageId"])
        if fields.get("DeleteAssociatedSnapshots") != "true":
            return response
        self.snapshots.remove(image.ebs_snapshot.id)
        return reply("DeregisterImage", deleteSnapshotResultSet=[{"returnCode": "success"}])

    def DescribeImages(self, region, fields, forward):
        response = forward()
        for name, (_, image) in self.made.items():
            disk = rf"(<ebs>(?:(?!</ebs>).)*?{image.ebs_snapshot.id}.*?</ebs>)".encode()
            sized = f"<volumeSize>{self._disk_gb[name]}<".encode()
            response.data = re.sub(
                disk, lambda found, size=sized: re.sub(rb"<volumeSize>\d+<", size, found[1]), response.data
            )
        return response

    def DescribeSnapshots(self, region, fields, forward):
        response = forward()
        size = f"<fullSnapshotSizeInBytes>{SNAPSHOT_BYTES}</fullSnapshotSizeInBytes>".encode()
        response.data = response.data.replace(b"<snapshotId>", size + b"<snapshotId>")
        return response
