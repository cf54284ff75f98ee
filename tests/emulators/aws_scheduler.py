"""EventBridge Scheduler's one-time schedules, in the default group. moto stores schedules and never runs them."""

import datetime
import json
import re
import time

from werkzeug.wrappers import Response

from tests.emulators.aws_ec2 import Refusal

ACTIONS = {"POST": "CreateSchedule", "GET": "GetSchedule", "PUT": "UpdateSchedule", "DELETE": "DeleteSchedule"}


class JsonRefusal(Refusal):
    def response(self):
        headers = {"x-amzn-ErrorType": self.code}
        return Response(json.dumps({"Message": str(self)}), self.status, headers, content_type="application/json")


def read_request(incoming, content):
    """A request's action and its fields."""
    name = incoming.path.removeprefix("/schedules").strip("/")
    if not name:
        return "ListSchedules", dict(incoming.args)
    return ACTIONS[incoming.method], {**json.loads(content or "{}"), "Name": name}


def schedule_arn(region, name):
    return f"arn:aws:scheduler:{region}:123456789012:schedule/default/{name}"


def due_at(schedule):
    assert schedule["ScheduleExpressionTimezone"] == "UTC"
    moment = datetime.datetime.strptime(schedule["ScheduleExpression"], "at(%Y-%m-%dT%H:%M:%S)")
    return moment.replace(tzinfo=datetime.timezone.utc).timestamp()


class Scheduler:
    def __init__(self, can_assume):
        self.can_assume = can_assume
        self.schedules = {}
        """By region and name."""
        self._tokens = {}

    def handle(self, action, region, fields):
        return Response(json.dumps(self._answer(action, region, fields)), content_type="application/json")

    def _answer(self, action, region, fields):
        if action == "ListSchedules":
            here = [each for (where, _), each in self.schedules.items() if where == region]
            return {"Schedules": [each for each in here if each["Name"].startswith(fields.get("NamePrefix", ""))]}
        key = region, fields["Name"]
        # The SDK repeats a request whose answer it lost, with the same token.
        if action == "CreateSchedule" and key in self.schedules and self._tokens[key] != fields.get("ClientToken", 0):
            raise JsonRefusal("ConflictException", f"Schedule {key[1]} already exists.", 409)
        if action != "CreateSchedule" and key not in self.schedules:
            raise JsonRefusal("ResourceNotFoundException", f"Schedule {key[1]} does not exist.", 404)
        if action == "GetSchedule":
            return self.schedules[key]
        if action == "DeleteSchedule":
            del self.schedules[key]
            return {}
        self._check(fields)
        self._tokens[key] = fields.get("ClientToken")
        # An update replaces the whole schedule: what it leaves out goes back to its default.
        defaults = {"State": "ENABLED", "ActionAfterCompletion": "NONE", "ScheduleExpressionTimezone": "UTC"}
        given = {name: value for name, value in fields.items() if name != "ClientToken"}
        facts = {"Arn": schedule_arn(*key), "GroupName": "default", "LastModificationDate": time.time()}
        self.schedules[key] = {**defaults, **given, **facts}
        return {"ScheduleArn": facts["Arn"]}

    def _check(self, fields):
        rules = {
            "The name is invalid.": re.fullmatch(r"[\w.-]{1,64}", fields["Name"]),
            "Invalid Schedule Expression.": re.fullmatch(
                r"at\(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\)", fields["ScheduleExpression"]
            ),
            "FlexibleTimeWindow is required.": "FlexibleTimeWindow" in fields,
            "The execution role you provide must allow AWS EventBridge Scheduler to assume the role.": self.can_assume(
                fields["Target"]["RoleArn"]
            ),
        }
        for message, kept in rules.items():
            if not kept:
                raise JsonRefusal("ValidationException", message)
