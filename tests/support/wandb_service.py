"""A stand-in for wandb's service on loopback. It answers the queries in the 0.32 client's source, and no others."""

import base64
import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

ENTITY = "someone"
KEY = "k" * 40
IDENTITY_TOKEN, ACCESS_TOKEN = "an.identity.token", "an-access-token"
HISTORY, SUMMARY = "wandb-history.jsonl", "wandb-summary.json"
WHEN = "2026-01-01T00:00:00"


class Refusal(Exception):
    """With an HTTP status and a message."""


@dataclass
class StoredRun:
    id: str
    project: str
    fields: dict = field(default_factory=dict)  # as the client's UpsertBucket names them
    state: str = "running"
    rows: list = field(default_factory=list)  # every one that came, so that repeats show
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields.get("config", "{}")).items()}

    @property
    def tags(self):
        return self.fields.get("tags", [])


class Service:
    def __init__(self):
        self.lock = threading.Lock()
        self.clear()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.service = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    def clear(self):
        self.runs, self.views, self.projects, self.deleted = {}, {}, set(), set()
        self.requests, self.unknown = [], []
        self.refused_names, self.refuses_rows, self.refuses_all = set(), False, False

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def delete(self, run):
        self.deleted.add(self.runs.pop(run.id).id)

    def answer(self, method, path, authorization, body):
        parts = unquote(path).strip("/").split("/")
        if method == "PUT":  # to an address that we gave out
            if parts[0] == "upload":
                self.runs[parts[1]].files["/".join(parts[2:])] = body
            return {}
        if parts == ["oidc", "token"] and parse_qs(body.decode())["assertion"] == [IDENTITY_TOKEN]:
            return {"access_token": ACCESS_TOKEN, "expires_in": 3600}
        accepted = ["Basic " + base64.b64encode(f"api:{KEY}".encode()).decode(), f"Bearer {ACCESS_TOKEN}"]
        if self.refuses_all or authorization not in accepted:
            self.requests.append("refused")
            raise Refusal(401, "user is not logged in")
        if parts[-1] == "file_stream":
            self.requests.append("file_stream")
            return self.stream(parts[-2], json.loads(body))
        request = json.loads(body) if parts == ["graphql"] else {"query": f"query {path}"}
        name = re.search(r"(?:query|mutation) ([\w/]+)", request["query"])[1]
        self.requests.append(name)
        if not hasattr(self, name):
            self.unknown.append(request["query"])
            raise Refusal(400, f"the stand-in does not know {name}")
        return {"data": getattr(self, name)(request.get("variables") or {})}

    def stream(self, run_id, sent):
        if run_id not in self.runs:
            raise Refusal(404, "run not found")
        run, files = self.runs[run_id], sent.get("files") or {}
        if HISTORY in files:
            if self.refuses_rows:
                raise Refusal(403, "storage is full")
            run.rows += map(json.loads, files[HISTORY]["content"])
        if SUMMARY in files:
            run.summary = json.loads(files[SUMMARY]["content"][-1])
        if sent.get("complete"):
            run.state = "failed" if sent.get("exitcode") else "finished"
        return {"exitcode": None, "limits": {}}

    # The GraphQL operations, under the client's names for them.

    def Viewer(self, _):
        person = {"id": "1", "entity": ENTITY, "username": ENTITY, "name": ENTITY, "email": "", "flags": "{}"}
        return {"viewer": person | {"teams": {"edges": []}}}

    GetDefaultEntity = GetViewer = Viewer

    def ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    def RunStoppedStatus(self, _):
        return {"project": {"run": {"stopped": False}}}

    def RunResumeStatus(self, given):
        run, bucket = self.runs.get(given["name"]), None
        if run:
            bucket = self.described(run) | {
                "logLineCount": 0,
                "eventsLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
                "eventsTail": "[]",
                "wandbConfig": '{"t": 1}',
            }
        return {"model": {"id": "1", "name": given["project"], "entity": {"id": "1", "name": ENTITY}, "bucket": bucket}}

    def UpsertBucket(self, given):
        run_id = given.get("name") or given["id"]
        if run_id in self.deleted:
            raise Refusal(409, f"run {run_id} was previously created and deleted; try a new run id")
        if given.get("displayName") in self.refused_names:
            raise Refusal(403, "permission denied")
        run = self.runs.setdefault(run_id, StoredRun(run_id, given.get("project")))
        run.fields |= {key: value for key, value in given.items() if value is not None}
        self.projects.add(run.project)
        project = {"id": "1", "name": run.project, "entity": {"id": "1", "name": ENTITY}}
        return {"upsertBucket": {"bucket": self.described(run) | {"project": project}, "inserted": True}}

    def described(self, run):
        return {
            "id": run.id,
            "name": run.id,
            "displayName": run.fields.get("displayName"),
            "config": run.fields.get("config", "{}"),
            "tags": run.tags,
            "state": run.state,
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.rows),
        }

    def Runs(self, given):
        if given["project"] not in self.projects:
            return {"project": None}
        wanted = [pair for choice in json.loads(given["filters"])["$or"] for pair in choice.items()]
        edges = [
            {"node": self.described(run), "cursor": run.id}
            for run in self.runs.values()
            if run.project == given["project"]
            and any(run.config.get(key.removeprefix("config.")) == value for key, value in wanted)
        ]
        return {"project": {"runCount": len(edges), "runs": {"edges": edges, "pageInfo": {"hasNextPage": False}}}}

    def CreateRunFiles(self, given):
        if given["run"] not in self.runs:
            raise Refusal(404, "run not found")
        files = [{"name": name, "uploadUrl": f"{self.url}/upload/{given['run']}/{name}"} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def ArtifactType(self, _):
        return {"project": {"artifact": None}}

    def CreateArtifact(self, _):
        """The client sends each table as a file of the run too, so its artifact is answered as one that we have."""
        artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def View(self, given):
        if given["name"] not in self.projects:
            return {"project": None}
        edges = [{"node": view} for view in self.views.values() if view["name"] == given["viewName"]]
        return {"project": {"allViews": {"edges": edges}}}

    def UpsertView2(self, given):
        view_id = given.get("id") or str(len(self.views) + 1)
        self.views[view_id] = given | {"id": view_id, "updatedAt": WHEN}
        return {"upsertView": {"view": self.views[view_id], "inserted": "id" not in given}}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        service = self.server.service
        try:
            with service.lock:
                status, answer = 200, service.answer(self.command, self.path, self.headers.get("Authorization"), body)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
