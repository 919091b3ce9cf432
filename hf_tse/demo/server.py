"""Serves the page, and restricts the server to uploaded files and their results."""

import os
import signal
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from unittest.mock import patch

from fastapi import Depends, HTTPException, Request

from ..errors import InputError
from ..pipeline import TSEPipeline
from ..utils.files import create_temporary_directory
from .backend import DemoBackend
from .page import STYLE, build_page

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


@contextmanager
def running(
    extract: TSEPipeline,
    host: str = "127.0.0.1",
    port: int | None = None,
    share: bool = False,
    max_upload_mb: float = 200,
    max_minutes: float = 90,
) -> Iterator[str]:
    """Serve the page and yield its URL. On exit, the server stops and all uploads and results are deleted.

    Args:
        host: The address to listen on. By default only this machine can reach it.
        port: By default the first free port from 7860.
        share: Also create a public link through Gradio's servers.
        max_upload_mb, max_minutes: The limits for each file.
    """
    if not (0 < max_upload_mb < float("inf") and max_minutes > 0):
        raise InputError(f"The limits must be positive numbers, got {max_upload_mb:g} MB and {max_minutes:g} minutes.")
    if port is not None and not 0 < port < 2**16:
        raise InputError(f"The port must be from 1 to 65535, got {port}.")
    with create_temporary_directory(Path(gettempdir()).resolve()) as directory:
        directory.chmod(0o700)
        # Gradio's default directory is readable by all users and served by their apps. Only this variable sets it.
        with patch.dict(os.environ, GRADIO_TEMP_DIR=str(directory)):
            page = build_page(DemoBackend(extract, directory, max_minutes), max_upload_mb)
            try:
                # Every option is explicit, or the environment variables of another Gradio app would apply.
                _, address, public_address = page.launch(
                    server_name=f"[{host}]" if ":" in host else host,
                    server_port=port,
                    share=share,
                    max_file_size=round(max_upload_mb * 2**20),
                    app_kwargs=_create_request_guard(directory, is_private=host in _LOOPBACK_HOSTS and not share),
                    enable_monitoring=False,
                    run_history=False,
                    mcp_server=False,
                    ssr_mode=False,
                    num_workers=0,
                    footer_links=[],
                    inline=False,
                    quiet=True,
                    prevent_thread_lock=True,
                    **STYLE,
                )
            except OSError:
                endpoint = host if port is None else f"port {port} of {host}"
                raise InputError(
                    f"Cannot listen on {endpoint}: it is in use, or not an address of this machine."
                ) from None
            try:
                yield public_address or address
            finally:
                page.close(verbose=False)


def serve(extract: TSEPipeline, open_browser: bool = False, **options: Any) -> None:
    """Serve the page until the process is interrupted. `options` are those of `running`."""
    # These signals must delete the uploads too.
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
        if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    with running(extract, **options) as address, suppress(KeyboardInterrupt):
        print(f"The demo is at {address} (Ctrl+C stops it).", flush=True)
        if open_browser:
            webbrowser.open(address)
        while True:
            time.sleep(1)


def _create_request_guard(directory: Path, is_private: bool) -> dict[str, Any]:
    """Return arguments for Gradio's FastAPI app, which would otherwise fetch any URL that is given as a file.

    Args:
        is_private: Accept only loopback host names, which prevents DNS rebinding.
    """

    async def check_request(request: Request) -> None:
        if is_private and request.url.hostname not in _LOOPBACK_HOSTS:
            raise HTTPException(403, "The demo answers only at localhost. For other names, start it with --host.")
        paths = [path for name, path in request.path_params.items() if name == "path_or_url"]
        if request.method == "POST" and "json" in request.headers.get("content-type", "json").lower():
            paths += _find_paths(await request.json()) if await request.body() else []
        if not all(_is_within(path, directory) for path in paths):
            raise HTTPException(403, "The demo takes and serves only files that were uploaded to it.")

    return {"dependencies": [Depends(check_request)]}


def _find_paths(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return ([value["path"]] if "path" in value else []) + _find_paths(list(value.values()))
    return [path for item in value for path in _find_paths(item)] if isinstance(value, list) else []


def _is_within(path: Any, directory: Path) -> bool:
    return isinstance(path, str) and Path(path).is_absolute() and Path(path).resolve().is_relative_to(directory)
