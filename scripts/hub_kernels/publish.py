"""Uploading a release, laid out as `kernel-builder upload` does it.

Every step can be repeated, and the builds arrive in one commit, so a failure never leaves half a variant on the Hub.
"""

import re
from pathlib import PurePosixPath

import huggingface_hub
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token
from packaging.version import Version

from .errors import ToolError
from .release import Release

REPO_TYPE = "kernel"
OLDEST_CLIENT = "2.3"
LOGIN = "run `hf auth login`, or set HF_TOKEN, with a token that may write"


def check_client() -> None:
    """An old client makes a kernel repo, and then refuses to write to it. The builder's shell has such a one."""
    if Version(huggingface_hub.__version__) < Version(OLDEST_CLIENT):
        raise ToolError(
            f"publish needs huggingface_hub {OLDEST_CLIENT} or later, and this is {huggingface_hub.__version__}: "
            "upgrade it, leave the Nix shell, or use `nix run .#build-and-upload`"
        )


def find_token() -> str:
    token = get_token()
    if not token:
        raise ToolError(f"not logged in to the Hub: {LOGIN}")
    if not re.fullmatch(r"[!-~]+", token):  # The HTTP client would refuse it, and quote it in escaped form.
        raise ToolError(f"the Hub token has a space or a character that is not ASCII: {LOGIN}")
    return token


def upload(release: Release, token: str, private: bool = False) -> str:
    """Returns the address of the version branch."""
    api = HfApi(token=token)
    try:
        _upload(api, release, private)
    except ToolError:
        raise
    except Exception as error:  # The client's transports and storage back ends have no base class in common.
        raise ToolError(_explain(error, release).replace(token, "<token>")) from None
    return f"{api.endpoint}/kernels/{release.repo_id}/tree/{release.branch}"


def _upload(api: HfApi, release: Release, private: bool) -> None:
    repo, branch = release.repo_id, release.branch
    api.create_repo(repo, repo_type=REPO_TYPE, private=private or None, exist_ok=True)
    if private and not api.repo_info(repo, repo_type=REPO_TYPE).private:
        raise ToolError(f"--private: {repo} exists and is public, so nothing was uploaded")
    api.create_branch(repo, repo_type=REPO_TYPE, branch=branch, exist_ok=True)
    heads = {ref.name: ref.target_commit for ref in api.list_repo_refs(repo, repo_type=REPO_TYPE).branches}
    new = branch != "main" and heads[branch] == heads["main"]  # also if an earlier attempt made it
    present = api.list_repo_tree(repo, repo_type=REPO_TYPE, revision=branch, recursive=True)
    outdated = [file.path for file in present if isinstance(file, RepoFile) and _is_outdated(file.path, release, new)]
    changes: list[CommitOperation] = [CommitOperationDelete(path) for path in outdated]
    changes += [CommitOperationAdd(*file) for file in release.files.items()]
    message = f"Upload {', '.join(release.variants)}"
    api.create_commit(repo, changes, repo_type=REPO_TYPE, revision=branch, commit_message=message)
    if any(re.fullmatch(r"v\d+", name) and int(name[1:]) > release.version for name in heads):
        return  # The card stays the newest version's.
    # Last, so that the card never names a version that is not there.
    card = CommitOperationAdd("README.md", release.card.encode())
    api.create_commit(repo, [card], repo_type=REPO_TYPE, commit_message=f"Update the card for {branch}")


def _is_outdated(path: str, release: Release, new_branch: bool) -> bool:
    """Variants that this release lacks stay, for users of other torch releases, unless they came along from main."""
    replaced = path.startswith(
        ("build/", "benchmarks/") if new_branch else tuple(f"build/{v}/" for v in release.variants)
    )
    return path not in release.files and (replaced or PurePosixPath("/", path).match("/benchmarks/benchmark*.py"))


def _explain(error: Exception, release: Release) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status == 401:
        return f"the Hub refused the login: {LOGIN}"
    cause = " ".join(str(getattr(error, "server_message", None) or error).split()) or type(error).__name__
    if status == 403:
        return f"this login may not write to {release.repo_id} ({cause}); new kernel repos need the Hub's approval"
    return f"the upload to {release.repo_id} did not finish ({cause}); it is safe to run this command again"
