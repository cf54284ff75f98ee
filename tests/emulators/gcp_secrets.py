"""Secret Manager: secrets, their versions and their policies."""

from tests.emulators.gcp_discovery import Refusal, Violation, exists, not_found


class Secrets:
    def __init__(self, iam):
        self.iam = iam
        self.secrets = {}
        self.versions = {}
        """Each secret's payloads, in order. One that is destroyed is None."""

    def handle(self, request):
        action, values = request.action.removeprefix("secretmanager.projects.secrets."), request.values
        if action == "list":
            return {"secrets": list(self.secrets.values())}
        path = f"projects/{values['projectsId']}/secrets/{values.get('secretsId') or request.query['secretId']}"
        if action == "create":
            if path in self.secrets:
                raise exists(path)
            self.secrets[path], self.versions[path] = {**request.body, "name": path}, []
        if path not in self.secrets:
            raise not_found(path)
        if action in ("create", "get", "patch"):
            self.secrets[path].update(request.body or {})
            return self.secrets[path]
        if action == "delete":
            del self.secrets[path], self.versions[path]
            self.iam.policies.pop(path, None)
            return {}
        if action.endswith("IamPolicy"):
            return self.iam.policy(path, request.body["policy"] if action == "setIamPolicy" else None)
        return self._version(action, path, values.get("versionsId", "latest"), request.body)

    def _version(self, action, path, name, body):
        versions = self.versions[path]
        if action == "addVersion":
            versions.append(body["payload"])
        number = len(versions) if name == "latest" else int(name)
        if not 0 < number <= len(versions):
            raise not_found(f"{path}/versions/{name}")
        if versions[number - 1] is None:
            raise Refusal(400, "failedPrecondition", "The secret version is in DESTROYED state.")
        if action == "versions.destroy":
            versions[number - 1] = None
        elif action not in ("addVersion", "versions.access"):
            raise Violation(f"The emulator has no {action}")
        return {"name": f"{path}/versions/{number}", "payload": versions[number - 1]}
