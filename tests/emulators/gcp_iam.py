"""Service accounts, custom roles and policies, and what they let a node do."""

import base64
import itertools
import re

from tests.emulators.gcp_discovery import Refusal, Violation, exists, not_found
from tests.emulators.gcp_rules import path_of

OBJECTS = {f"storage.objects.{action}" for action in ("create", "delete", "get", "list", "update")}
PREDEFINED = {
    "roles/storage.objectUser": OBJECTS,
    "roles/storage.bucketViewer": {"storage.buckets.get", "storage.buckets.list"},
    "roles/artifactregistry.reader": {"artifactregistry.repositories.downloadArtifacts"},
    "roles/compute.instanceAdmin.v1": {f"compute.instances.{each}" for each in ("delete", "get", "setLabels", "stop")},
    "roles/compute.networkUser": {"compute.subnetworks.use", "compute.subnetworks.useExternalIp"},
    "roles/iam.serviceAccountUser": {"iam.serviceAccounts.actAs"},
    "roles/secretmanager.secretAccessor": {"secretmanager.versions.access"},
    "roles/secretmanager.secretVersionManager": {"secretmanager.versions.add", "secretmanager.versions.destroy"},
}
TYPES = {"instances": "compute.googleapis.com/Instance", "disks": "compute.googleapis.com/Disk"}
# The terms of a condition that are understood here, each with its test of a resource's name.
TERMS = {
    r'resource\.name == "(.+)"': lambda name, wanted: name == wanted,
    r'resource\.name\.startsWith\("(.+)"\)': str.startswith,
    r'resource\.name\.extract\("(.+)\{name\}"\)\.startsWith\("(.+)"\)': (
        lambda name, before, start: name.partition(before)[2].startswith(start)
    ),
    r'resource\.type != "(.+)"': lambda name, other: TYPES.get(name.split("/")[-2]) != other,
}


def _is_true(term, name):
    for pattern, test in TERMS.items():
        if match := re.fullmatch(pattern, term):
            return test(name, *match.groups())
    raise Violation(f"The emulator cannot judge the condition {term}")


def _holds(condition, target, key):
    """Judge alternatives, of which each is one term, or in brackets several that must all hold."""
    name = target
    if target.startswith("buckets/"):
        name = f"projects/_/{target}/objects/{key}" if key else f"projects/_/{target}"
    alternatives = [each[1:-1] if each[0] == "(" else each for each in condition["expression"].split(" || ")]
    return any(all(_is_true(term, name) for term in each.split(" && ")) for each in alternatives)


def launch_permissions(zone, name, properties):
    """What making one instance takes, as pairs of a permission and a resource."""
    project = zone.partition("/zones/")[0]
    instance, disk = f"{zone}/instances/{name}", f"{zone}/disks/{name}"
    yield from [("compute.instances.create", instance), ("compute.disks.create", disk)]
    setters = {"labels": "Labels", "metadata": "Metadata", "tags": "Tags", "serviceAccounts": "ServiceAccount"}
    yield from ((f"compute.instances.set{what}", instance) for key, what in setters.items() if properties.get(key))
    boot = properties["disks"][0]["initializeParams"]
    if boot.get("labels"):
        yield "compute.disks.setLabels", disk
    if path_of(boot["sourceImage"]).startswith(f"{project}/"):
        yield "compute.images.useReadOnly", path_of(boot["sourceImage"])
    for card in properties["networkInterfaces"]:
        yield "compute.subnetworks.use", path_of(card["subnetwork"])
        if card.get("accessConfigs"):
            yield "compute.subnetworks.useExternalIp", path_of(card["subnetwork"])
    if properties.get("resourcePolicies"):
        yield "compute.resourcePolicies.use", project
    for account in properties.get("serviceAccounts", []):
        yield "iam.serviceAccounts.actAs", f"{project}/serviceAccounts/{account['email']}"


class Iam:
    def __init__(self):
        self.accounts = {}
        self.roles = {}
        self.policies = {}
        self.serial = itertools.count(1)

    def handle(self, request):
        kind, action = request.action.split(".")[-2:]
        project = request.values.get("projectsId")
        if kind == "projects":
            project = request.values.get("resource") or request.values["projectId"]
            if action == "get":
                return {"projectId": project, "projectNumber": "1234567890", "lifecycleState": "ACTIVE"}
            return self.policy(f"projects/{project}", request.body.get("policy"))
        table = self.accounts if kind == "serviceAccounts" else self.roles
        if action == "create":
            create = self.create_account if kind == "serviceAccounts" else self._create_role
            return create(project, request.body)
        if action == "list":
            mine = [item for item in table.values() if item["name"].startswith(f"projects/{project}/")]
            return {"accounts" if table is self.accounts else "roles": [i for i in mine if not i.get("deleted")]}
        key = request.values.get("serviceAccountsId") or f"projects/{project}/roles/{request.values['rolesId']}"
        if key not in table:
            raise not_found(key)
        if action.endswith("IamPolicy"):
            return self.policy(table[key]["name"], request.body["policy"] if action == "setIamPolicy" else None)
        if action == "delete" and table is self.accounts:
            self._delete_account(key)
            return {}
        if action in ("delete", "undelete"):
            if table[key].get("deleted") and action == "delete":
                raise Refusal(400, "failedPrecondition", f"The role {key} is already deleted.")
            table[key]["deleted"] = action == "delete"  # Google keeps a deleted role for a week
        elif action == "patch":
            table[key].update(request.body.get("serviceAccount", request.body))
        elif action != "get":
            raise Violation(f"The emulator has no {request.action}")
        return table[key]

    def account(self, email):
        if email not in self.accounts:
            raise Refusal(400, "badRequest", f"Service account {email} does not exist.")
        return self.accounts[email]

    def create_account(self, project, body):
        given = body.get("serviceAccount", {})
        if not re.fullmatch(r"[a-z][-a-z0-9]{4,28}[a-z0-9]", body["accountId"]):
            raise Violation(f"Invalid account id {body['accountId']}")
        if len(given.get("description", "").encode()) > 256 or len(given.get("displayName", "").encode()) > 100:
            raise Violation("The service account's description or display name is too long")
        email = f"{body['accountId']}@{project}.iam.gserviceaccount.com"
        if email in self.accounts:
            raise exists(email)
        self.accounts[email] = {
            **given,
            "name": f"projects/{project}/serviceAccounts/{email}",
            "email": email,
            "projectId": project,
            "uniqueId": str(next(self.serial)),
        }
        return self.accounts[email]

    def _delete_account(self, email):
        """Its grants stay in the policies, marked as deleted."""
        self.policies.pop(self.accounts[email]["name"], None)
        member, uid = f"serviceAccount:{email}", self.accounts.pop(email)["uniqueId"]
        for policy in self.policies.values():
            for binding in policy["bindings"]:
                binding["members"] = [f"deleted:{m}?uid={uid}" if m == member else m for m in binding["members"]]

    def _create_role(self, project, body):
        name = f"projects/{project}/roles/{body['roleId']}"
        if not re.fullmatch(r"[\w.]{3,64}", body["roleId"]):
            raise Violation(f"Invalid role id {body['roleId']}")
        if name in self.roles:
            raise exists(name)
        self.roles[name] = {**body["role"], "name": name}
        return self.roles[name]

    def policy(self, target, new=None):
        """Read a policy, or replace it."""
        current = self.policies.setdefault(target, {"bindings": [], "etag": "AA==", "version": 3})
        if new is None:
            return current
        # The provider sends no etag with a policy that it empties, and Google then takes it unconditionally.
        if new.get("etag", current["etag"]) != current["etag"]:
            raise Refusal(409, "aborted", "There were concurrent policy changes.")
        bindings = [binding for binding in new.get("bindings") or [] if binding.get("members")]
        for binding in bindings:
            if "condition" in binding and new.get("version") != 3:
                raise Violation("A policy with conditions must be of version 3")
            if binding["role"] not in self.roles and binding["role"] not in PREDEFINED:
                raise Refusal(400, "badRequest", f"Role {binding['role']} does not exist")
            for member in binding["members"]:
                if member.startswith("serviceAccount:"):
                    self.account(member.partition(":")[2])
        current.update(bindings=bindings, etag=base64.b64encode(str(next(self.serial)).encode()).decode())
        return current

    def allows(self, email, permission, target, key=None):
        """Whether a policy on `target`, or on its project, gives the account that permission. `key` is an object's."""
        for holder in {target, "/".join(target.split("/")[:2])}:
            for binding in self.policies.get(holder, {}).get("bindings", []):
                role = self.roles.get(binding["role"], {})
                held = PREDEFINED.get(binding["role"]) or role.get("includedPermissions", [])
                if (
                    f"serviceAccount:{email}" in binding["members"]
                    and permission in held
                    and not role.get("deleted")
                    and ("condition" not in binding or _holds(binding["condition"], target, key))
                ):
                    return True
        return False

    def listing(self):
        yield from (account["name"] for account in self.accounts.values())
        # All stacks share the role of heads, which is free and is never deleted.
        yield from (name for name, role in self.roles.items() if not role.get("deleted") and "gpupoolHead" not in name)
        for target, policy in self.policies.items():
            for binding in policy["bindings"]:
                yield from (f"{target}: {binding['role']} for {member}" for member in binding["members"])
