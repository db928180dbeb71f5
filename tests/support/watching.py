"""The dashboard as a user meets it: the command, a site's gateway in front of it, and a browser."""

import http.client
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import psutil
from harness import wait_for
from mlflow import MlflowClient


@contextmanager
def dashboard_of(project, *runs):
    with project.start("dashboard", *runs, "--port", "0", stdout=subprocess.PIPE) as command:
        try:
            command.page = command.stdout.readline().split()[-1]
            origin, _, command.token = command.page.partition("/?token=")
            command.address = origin.replace("//", f"//anyone:{command.token}@")
            command.tunnel = command.stdout.readline()
            yield command
            servers = psutil.Process(command.pid).children(recursive=True)
        finally:
            command.send_signal(signal.SIGINT)
    assert command.returncode == 0, f"the dashboard ended with {command.returncode}"
    left = psutil.wait_procs(servers, 5)[1]
    assert all(server.status() == "zombie" for server in left), f"it left {left}"


def only_run(address, experiment):
    client = MlflowClient(address)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    def curve(name):
        return sorted((p.step, p.value) for p in client.get_metric_history(run.info.run_id, name))

    return run, curve


class Gateway(ThreadingHTTPServer):
    """Passes on only what has the right credentials, and keeps a copy. While closed, it hangs."""

    def __init__(self, behind, authorization):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.behind, self.authorization = urlsplit(behind), authorization
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.is_open, self.held, self.passed = threading.Event(), 0, []
        self.is_open.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *details):
        self.is_open.set()
        self.shutdown()
        super().__exit__(*details)


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        gateway, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if not gateway.is_open.is_set():
            gateway.held += 1
            gateway.is_open.wait()
            return
        if self.headers["Authorization"] != gateway.authorization:
            return self.send_error(401)
        gateway.passed.append(self.path + body.decode())
        connection = http.client.HTTPConnection(gateway.behind.hostname, gateway.behind.port)
        headers = dict(self.headers) | {"Authorization": f"Bearer {gateway.behind.password}"}
        connection.request(self.command, self.path, body, headers)
        with suppress(ConnectionError), connection.getresponse() as reply:
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.read())

    do_GET = do_POST = do_PUT = relay

    def log_message(self, *_):
        pass


def missing_browser():
    return None if shutil.which("chromium") else "needs Chromium"


def drawn_curves(link, picture):
    """Each line of the page's chart: its points, and its strokes on the screen."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 640})
        here = link.partition("?")[0]
        page.route(lambda url: not url.startswith(here), lambda route: route.abort())
        page.goto(link, timeout=120_000)
        page.wait_for_selector(".js-plotly-plot .scatterlayer .js-line", timeout=120_000)
        for button in page.get_by_role("button", name="Close", exact=True).all():
            button.click()  # MLflow's welcome
        page.wait_for_timeout(1000)  # for the chart to take the room
        curves = page.eval_on_selector(
            ".js-plotly-plot",
            """chart => [...chart.querySelectorAll(".scatterlayer .trace")].map((trace, i) => ({
                points: chart.data[i].x.map((x, j) => [x, chart.data[i].y[j]]),
                strokes: [...trace.querySelectorAll(".js-line")].map(e => e.getAttribute("d")),
            }))""",
        )
        page.screenshot(path=picture)
        browser.close()
    return curves


def assert_moves(image):
    """For a browser's locator of an animated image."""
    wait_for("the image", lambda: image.evaluate("image => image.naturalWidth"), 60)
    first = image.screenshot(animations="allow")
    wait_for("another frame", lambda: image.screenshot(animations="allow") != first, 30)
