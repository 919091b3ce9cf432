"""A mock Hub on loopback: the HTTP endpoints that the real client needs to push, load and stream."""

import base64
import json
import re
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

REPO = r"(?P<kind>model|dataset)s/(?P<name>[^/]+/[^/]+)"
HUB_ID = r"(?:[\w-]+/)?[\w.-]+"
# The dataset type pattern is the entry in the Hub's error message. Licenses and tasks are subsets of the Hub's lists.
METADATA_PATTERNS = {
    "license": r"apache-2\.0|mit|cc0-1\.0|cc-by(-nc)?(-sa)?-[34]\.0|other|unknown",
    "language": "[a-z]{2,3}|multilingual|code",
    "pipeline_tag": "audio-to-audio",
    "base_model": HUB_ID,
    "datasets": HUB_ID,
}


def parse_metadata(card):
    match = re.match(b"---\n(.*?)\n---", card, re.DOTALL)
    return yaml.safe_load(match[1]) or {} if match else {}


def find_metadata_errors(card):
    metadata, checks = parse_metadata(card), []
    for key, pattern in METADATA_PATTERNS.items():
        values = metadata.get(key, [])
        checks += [(key, value, pattern) for value in (values if isinstance(values, list) else [values])]
    for entry in metadata.get("model-index", []):
        checks.append(("model-index.name", entry.get("name"), ".+"))
        for result in entry["results"]:
            checks.append(("task.type", result["task"].get("type"), ".+"))
            checks.append(("dataset.name", result["dataset"].get("name"), ".+"))
            checks.append(("dataset.type", result["dataset"].get("type"), HUB_ID))
            checks += [("metrics.type", metric.get("type"), ".+") for metric in result["metrics"]]
    return [
        f'"{key}" with value "{value}" fails to match the required pattern: /^{pattern}$/'
        for key, value, pattern in checks
        if not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII | re.DOTALL))
    ]


class Repository:
    def __init__(self):
        self.commits = {"0" * 40: {}}
        self.branches = {"main": "0" * 40}
        self.messages = []

    def get_sha(self, revision=None):
        return self.branches.get(revision or "main", revision)

    def get_files(self, revision=None):
        return self.commits[self.get_sha(revision)]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.lfs_objects = {}
        self.private = set()
        self.requests = []

    def __getitem__(self, name):
        return self.repositories["model", name]


class Handler(BaseHTTPRequestHandler):
    ROUTES = {
        "POST /api/repos/create": "create_repository",
        "POST /api/validate-yaml": "validate_yaml",
        f"POST /api/{REPO}/branch/(?P<branch>.+)": "create_branch",
        f"POST /api/{REPO}/preupload/.+": "select_upload_modes",
        f"POST /api/{REPO}/commit/(?P<revision>.+)": "create_commit",
        f"POST /api/{REPO}/paths-info/(?P<revision>.+)": "get_paths_info",
        r"POST /.+\.git/info/lfs/objects/batch": "prepare_lfs_uploads",
        "PUT /lfs/(?P<oid>.+)": "store_lfs_object",
        f"GET /api/{REPO}/tree/(?P<revision>[^/]+)/?(?P<directory>.*)": "list_tree",
        f"GET /api/{REPO}(/revision/(?P<revision>.+))?": "get_repository_info",
        "GET /((?P<kind>dataset)s/)?(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)": "download_file",
    }

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command.replace('HEAD', 'GET')} {urlsplit(self.path).path}"
        self.server.requests.append(request)
        for pattern, method in self.ROUTES.items():
            if match := re.fullmatch(pattern, request):
                arguments = {key: value and unquote(value) for key, value in match.groupdict().items()}
                if "name" in arguments:
                    self.name = arguments.pop("name")
                    self.repo = self.server.repositories.get((arguments.pop("kind") or "model", self.name))
                    if self.repo is None:
                        return self.reply_not_found("RepoNotFound")
                    if self.repo.get_sha(arguments.get("revision")) not in self.repo.commits:
                        return self.reply_not_found("RevisionNotFound")
                return getattr(self, method)(**arguments)
        self.reply_not_found("EntryNotFound")

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def reply_not_found(self, code):
        self.reply({"error": code}, 404, {"X-Error-Code": code})

    def log_message(self, *_):
        pass

    def validate_yaml(self):
        self.reply_with_errors(find_metadata_errors(json.loads(self.body)["content"].encode()))

    def reply_with_errors(self, errors):
        self.reply({"errors": [{"message": error} for error in errors]}, 400 if errors else 200)

    def create_repository(self):
        request = json.loads(self.body)
        kind, name = request.get("type") or "model", f"{request.get('organization') or 'me'}/{request['name']}"
        is_new = (kind, name) not in self.server.repositories
        if is_new and (request.get("private") or request.get("visibility") == "private"):
            self.server.private.add(name)
        self.server.repositories.setdefault((kind, name), Repository())
        self.reply({"url": f"{self.server.url}/{'datasets/' * (kind == 'dataset')}{name}"})

    def create_branch(self, branch):
        self.repo.branches.setdefault(branch, self.repo.get_sha())
        self.reply({})

    def select_upload_modes(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith((".parquet", ".safetensors")) else "regular" for path in paths]
        files = [
            {"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in zip(paths, modes, strict=True)
        ]
        self.reply({"files": files})

    def prepare_lfs_uploads(self):
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{entry['oid']}"}}
        self.reply({"objects": objects})

    def store_lfs_object(self, oid):
        self.server.lfs_objects[oid] = self.body
        self.reply({})

    def create_commit(self, revision):
        files = dict(self.repo.get_files(revision))
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header":
                self.repo.messages.append(value["summary"])
            elif key == "deletedFile":
                del files[value["path"]]
            else:
                is_lfs = key == "lfsFile"
                files[value["path"]] = (
                    self.server.lfs_objects[value["oid"]] if is_lfs else base64.b64decode(value["content"])
                )
        if errors := find_metadata_errors(files.get("README.md", b"")):
            return self.reply_with_errors(errors)
        sha = self.repo.branches[revision] = sha1(self.repo.get_sha(revision).encode() + self.body).hexdigest()
        self.repo.commits[sha] = files
        self.reply({"commitUrl": f"{self.server.url}/{self.name}/commit/{sha}", "commitOid": sha})

    def get_repository_info(self, revision):
        files = self.repo.get_files(revision)
        metadata = parse_metadata(files.get("README.md", b""))
        fields = {key: metadata.get(key) for key in ("pipeline_tag", "library_name")}
        siblings = [{"rfilename": path} for path in files]
        self.reply({"id": self.name, "sha": self.repo.get_sha(revision), "siblings": siblings, **fields})

    def list_entries(self, revision):
        files = self.repo.get_files(revision)
        directories = {path.rpartition("/")[0] for path in files} - {""}
        entries = [{"type": "file", "path": path, "size": len(content)} for path, content in files.items()]
        return [
            entry | {"oid": "0" * 40}
            for entry in entries + [{"type": "directory", "path": path} for path in directories]
        ]

    def list_tree(self, revision, directory):
        is_recursive = "recursive=true" in self.path.lower()
        pattern = re.escape(directory + "/" * bool(directory)) + (".+" if is_recursive else "[^/]+")
        entries = [entry for entry in self.list_entries(revision) if re.fullmatch(pattern, entry["path"])]
        self.reply(entries) if entries or not directory else self.reply_not_found("EntryNotFound")

    def get_paths_info(self, revision):
        request = re.findall("paths=([^&]+)", unquote(self.body.decode()))
        self.reply([entry for entry in self.list_entries(revision) if entry["path"] in request])

    def download_file(self, revision, path):
        if (content := self.repo.get_files(revision).get(path)) is None:
            return self.reply_not_found("EntryNotFound")
        headers = {"ETag": f'"{sha256(content).hexdigest()}"', "X-Repo-Commit": self.repo.get_sha(revision)}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(content, 200, headers)
        start, end = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
        self.reply(content[start : end + 1], 206, headers | {"Content-Range": f"bytes {start}-{end}/{len(content)}"})
