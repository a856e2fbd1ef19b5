"""`guidecap serve`."""

from dataclasses import replace
from typing import Annotated

import typer

from guidecap.base.errors import exit_on_error
from guidecap.cli import decode_options
from guidecap.cli.options import HostOption, ModelOption, PortOption, load_captioner
from guidecap.cli.outputs import TrustCode
from guidecap.server.listener import DEFAULT_HOST, TOKEN_VARIABLE, open_listener


def serve(
    model: ModelOption = None,
    trust_code: TrustCode = False,
    host: HostOption = DEFAULT_HOST,
    port: PortOption = 8000,
    allowed_hosts: Annotated[
        list[str] | None,
        typer.Option("--allow-host", help="Another host name that clients use. Repeat it for each."),
    ] = None,
    beam: decode_options.Beam = None,
    length_norm: decode_options.LengthNorm = None,
    max_length: decode_options.MaxLength = None,
    temperature: decode_options.Temperature = None,
    top_p: decode_options.TopP = None,
    seed: decode_options.Seed = None,
    prefix: decode_options.Prefix = None,
    context_assignments: decode_options.ContextAssignments = None,
) -> None:
    """Keep a captioner loaded, and answer POST /caption and OpenAI's /v1/chat/completions.

    If GUIDECAP_TOKEN is set, requests need it as a bearer token. It is required on any address but loopback.

    \b
    Example:
      guidecap serve --port 8000
      curl --data-binary @photo.jpg http://127.0.0.1:8000/caption
    """
    overrides = decode_options.collect_overrides(
        beam, length_norm, max_length, temperature, top_p, seed, prefix
    )
    with open_listener(host, port, allowed_hosts=allowed_hosts or ()) as listener:
        captioner = load_captioner(model, trust_code)
        from guidecap.captioner.context import parse_context_assignments
        from guidecap.server.captioning import create_caption_app

        with exit_on_error(decode_options.OPTION_NAMES):
            context = parse_context_assignments(context_assignments)
            captioner.caption([], context=context or {}, **overrides)  # validates the options
        captioner = replace(captioner, decode_params=captioner.resolve_decode_params(overrides))
        app = create_caption_app(captioner, listener.policy, context)
        token_note = f", with the token in {TOKEN_VARIABLE}" if listener.policy.token else ""
        print(f"Serving {captioner.model.name} at {listener.url}{token_note}. Ctrl-C stops it.", flush=True)
        listener.run_app(app)
