"""What every route is given, and how it answers."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.encoders import jsonable_encoder
from fastapi.responses import JSONResponse

from potatoq.admin import audit
from potatoq.app.base import Potatoq
from potatoq.dashboard.access import Access, Visitor
from potatoq.dashboard.history import History


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Escape all but ASCII, since a message's text can hold a lone surrogate, which UTF-8 cannot."""
        return json.dumps(jsonable_encoder(content)).encode()


@dataclass(frozen=True)
class Site:
    app: Potatoq
    access: Access
    history: History
    timeout: float  # for the replies of workers


@dataclass(frozen=True)
class Visit:
    site: Site
    visitor: Visitor

    @property
    def app(self) -> Potatoq:
        return self.site.app

    @property
    def timeout(self) -> float:
        return self.site.timeout

    def record(self, action: str, target: str | list[str], detail: str = "") -> None:
        audit.record(self.app, f"{self.visitor.name} (dashboard)", action, target, detail)


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def cookie_name(request: Request) -> str:
    """Browsers share cookies between the ports of a host, where several dashboards may run."""
    return f"potatoq_session_{request.url.port or ''}"


def signed_in(request: Request) -> Visit:
    site = site_of(request)
    if visitor := site.access.visitor(request.cookies.get(cookie_name(request), "")):
        return Visit(site, visitor)
    raise HTTPException(401, "Sign in first.")


Viewer = Annotated[Visit, Depends(signed_in)]


def operating(visit: Viewer) -> Visit:
    if visit.visitor.role != "operator":
        raise HTTPException(403, "Only an operator may do this. You are signed in as a viewer.")
    return visit


Operator = Annotated[Visit, Depends(operating)]
