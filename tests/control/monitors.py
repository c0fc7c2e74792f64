"""Flower and celery-manager, each running on real Celery, and each driven through its HTTP API."""

import json
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

PATIENCE = 60

MANAGER_APP = """
    from celery_manager import CeleryManagerConfig
    from celery_manager.api.app import create_app
    from celery_manager.auth.users import create_user
    from controlled import app

    site, session_factory = create_app(CeleryManagerConfig(app, secret_key="test", cookie_secure=False))
    with session_factory() as session:
        create_user(session, "operator", "a-test-password")
        session.commit()
"""


class Monitor:
    """`worker` and `task` give what the tool shows, in one shape for both tools. None is "not yet"."""

    def __init__(self, server):
        self.server, self.url = server, None
        self._opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())

    def connect(self):
        self.url = self.server.wait_for_log(r"http://127\.0\.0\.1:[1-9]\d*\s")[0].strip()

    def get(self, path):
        try:
            return self._open(Request(self.url + path))
        except HTTPError as error:
            if error.code != 404:
                raise
            return None

    def post(self, path, body=None):
        data = json.dumps(body or {}).encode()
        return self._open(Request(self.url + path, data, {"Content-Type": "application/json"}))

    def _open(self, request):
        with self._opener.open(request, timeout=PATIENCE) as response:
            return json.load(response)


class Flower(Monitor):
    def __init__(self, processes):
        flags = ("--address=127.0.0.1", "--port=0", "--inspect_timeout=1000", "--enable_events=false")
        env = {"FLOWER_UNAUTHENTICATED_API": "true"}
        super().__init__(processes.celery("-A", "controlled", "flower", *flags, env=env))

    def worker(self, name):
        shown = (self.get(f"/api/workers?refresh=1&workername={name}") or {}).get(name, {})
        if not {"stats", "active", "scheduled", "active_queues", "registered", "conf"} <= shown.keys():
            return None
        return {
            "pid": shown["stats"]["pid"],
            "slots": len(shown["stats"]["pool"]["processes"]),
            "queues": sorted(queue["name"] for queue in shown["active_queues"]),
            "active": [request["id"] for request in shown["active"]],
            "delayed": [entry["request"]["id"] for entry in shown["scheduled"]],
        }

    def task(self, task_id):
        shown = self.get(f"/api/task/info/{task_id}")
        states = {"SUCCESS": "succeeded", "FAILURE": "failed", "REVOKED": "revoked"}
        return shown and (shown["name"], states.get(shown["state"]), shown["worker"])

    def start_task(self, name, args, **options):
        return self.post(f"/api/task/send-task/{name}", {"args": args, **options})["task-id"]

    def resize(self, worker, direction):
        self.post(f"/api/worker/pool/{direction}/{worker}")

    def change_queue(self, worker, action, queue):
        self.post(f"/api/worker/queue/{action}-consumer/{worker}?queue={queue}")

    def limit_rate(self, worker, task, rate):
        self.post(f"/api/task/rate-limit/{task}?{urlencode({'workername': worker, 'ratelimit': rate})}")

    def revoke(self, task_id, terminate):
        self.post(f"/api/task/revoke/{task_id}?terminate={terminate}")

    def shut_down(self, worker):
        self.post(f"/api/worker/shutdown/{worker}")


class Manager(Monitor):
    def __init__(self, processes):
        processes.write("manager.py", MANAGER_APP)
        super().__init__(processes.start("uvicorn", "manager:site", "--host=127.0.0.1", "--port=0"))
        listener = ("events", "--celery-app=controlled:app", "--db-url=sqlite:///celery_manager.db")
        processes.start("celery-manager", *listener)

    def connect(self):
        super().connect()
        self.post("/api/auth/login", {"username": "operator", "password": "a-test-password"})

    def worker(self, name):
        shown = next((each for each in self.get("/api/workers")["workers"] if each["name"] == name), None)
        return shown and {
            "pid": shown["pid"],
            "slots": shown["pool_processes"],
            "queues": shown["queues"],
            "active": [request["id"] for request in shown["active"]],
            "delayed": [request["id"] for request in shown["scheduled"]],
        }

    def task(self, task_id):
        shown = self.get(f"/api/tasks/{task_id}")
        return shown and (shown["task_name"], shown["status"], shown["worker"])

    def start_task(self, name, args, **options):
        return self.post("/api/tasks/start", {"task_name": name, "args": args, **options})["task_id"]

    def resize(self, worker, direction):
        self._order(f"/api/workers/{worker}/pool/{direction}")

    def change_queue(self, worker, action, queue):
        self._order(f"/api/workers/{worker}/queues/{action}", queue=queue)

    def limit_rate(self, worker, task, rate):
        self._order("/api/tasks/rate-limit", task_name=task, rate_limit=rate, destination=[worker])

    def revoke(self, task_id, terminate):
        self.post(f"/api/tasks/{task_id}/cancel?terminate={terminate}")

    def shut_down(self, worker):
        self.post(f"/api/workers/{worker}/shutdown")

    def _order(self, path, **body):
        assert self.post(path, body)["errors"] == {}
