"""Checking whether the user's token may write to a repo, without creating anything."""

from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from mlxq.runtime import HubError
from mlxq.storage.hub.failures import LOG_IN, RequestFailed, hub_request, in_time, status_of


class Account:
    """The Hub's information about the token's owner.

    If the server gives none, nothing is refused.
    """

    def __init__(self, repo_id: str) -> None:
        self.has_token = bool(get_token())
        self._facts: dict[str, Any] = {}
        with hub_request("upload to", repo_id):
            try:
                self._facts = in_time(HfApi().whoami) if self.has_token else {}
            except HfHubHTTPError as error:
                if status_of(error) != 404:
                    raise
        self._token = self._facts.get("auth", {}).get("accessToken", {})

    def require_token(self, repo_id: str) -> None:
        if not self.has_token:
            raise RequestFailed(f"cannot upload to {repo_id} without a token; {LOG_IN}")

    def full_id(self, repo_id: str) -> str:
        """Put a bare name into the user's own namespace."""
        if "/" in repo_id:
            return repo_id
        if "name" not in self._facts:
            raise HubError(f"cannot tell whose repo {repo_id} is; give it as USER/{repo_id}")
        return f"{self._facts['name']}/{repo_id}"

    def may_be_free(self, namespace: str) -> bool:
        """Whether the Hub reports no paid plan for this user or organisation."""
        owners = [self._facts, *self._facts.get("orgs", ())]
        matching = [x for x in owners if str(x.get("name")).lower() == namespace.lower()]
        return not any(x.get("isPro") or x.get("isEnterprise") or x.get("plan") for x in matching)

    def _may_create_in(self, namespace: str) -> bool:
        grants = self._token.get("fineGrained")
        if grants is not None:
            scopes = [x for x in grants.get("scoped", []) if "repo.write" in x["permissions"]]
            return namespace in [str(scope["entity"].get("name")).lower() for scope in scopes]
        if "orgs" not in self._facts:
            return True
        orgs = [org["name"] for org in self._facts["orgs"] if org.get("roleInOrg") != "read"]
        return namespace in [name.lower() for name in (self._facts["name"], *orgs)]

    def check_may_write(self, repo_id: str, exists: bool) -> None:
        if self._token.get("role") == "read":
            raise HubError(f"cannot upload to {repo_id}: the token is read-only; use a write token")
        namespace = repo_id.partition("/")[0]
        if not exists and not self._may_create_in(namespace.lower()):
            raise HubError(
                f"cannot upload to {repo_id}: it does not exist, and this token may not create "
                f"repos in {namespace}; check the name, or use a token that may"
            )
        is_owner = self._token.get("role") == "write" and namespace == self._facts.get("name")
        if exists and self.has_token and not is_owner:
            with hub_request("upload to", repo_id, ", or open a pull request with --create-pr"):
                in_time(lambda: HfApi().auth_check(repo_id, write=True))
