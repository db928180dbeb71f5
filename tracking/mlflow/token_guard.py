"""The dashboard's token. gunicorn loads this module as its config, so that the check runs inside
MLflow's own server, and there is no second port that would answer without it."""

import hmac
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

TOKEN_VARIABLE = "SLURMRL_DASHBOARD_TOKEN"
READY = "ready"
"""This file appears in the server's folder once it holds its port, and the check is in place."""
_REFUSAL = "Open the address that `dispatch_job dashboard` printed, with its token.\n"
_REFUSED_BODY_BYTES = 2**20


def post_worker_init(worker: Any) -> None:
    """gunicorn calls this before a worker takes its first request."""
    worker.wsgi = guarded(worker.wsgi, os.environ[TOKEN_VARIABLE])
    Path(READY).touch()


def guarded(application: WSGIApplication, token: str) -> WSGIApplication:
    """A browser gives the token once, as `?token=`, and gets a cookie for it. A program gives it
    as a bearer token, or as the password."""
    from werkzeug import Request, Response
    from werkzeug.utils import redirect

    def is_right(given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), token.encode())

    def answer(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        request = Request(environ, populate_request=False, shallow=True)
        # Browsers share cookies among ports, and a user may have several dashboards open.
        cookie, login = f"slurmrl-{request.host.rpartition(':')[2]}", request.authorization
        in_address = request.args.get("token")
        if request.path == "/" and is_right(in_address):
            reply = redirect("/")  # takes the token out of the address bar; a #fragment stays
            reply.set_cookie(cookie, token, httponly=True, samesite="Lax")
            return reply(environ, start)
        in_header = (login.token or login.password) if login else None
        if any(map(is_right, (in_address, in_header, request.cookies.get(cookie)))):
            return application(environ, start)
        # Read the body before refusing. Otherwise gunicorn drains it after the reply, and may
        # swallow the connection's next request along with it.
        environ["wsgi.input"].read(_REFUSED_BODY_BYTES)
        return Response(_REFUSAL, 403)(environ, start)

    return answer
