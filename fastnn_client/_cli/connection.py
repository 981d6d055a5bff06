"""The flags that reach a server, and the client or private server that they lead to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from fastnn_client._cli.data_flags import name_value_pairs
from fastnn_client._errors import InputError

if TYPE_CHECKING:
    from fastnn_client._clients.blocking import FastNNClient
    from fastnn_client._serving.resolve import LocalModel

DeviceFlag = Annotated[
    str, Option(metavar="cpu|auto|cuda:N", help="Where the local Triton runs its models.")
]


@dataclass(frozen=True)
class Connection:
    """An option group: see `with_option_groups`."""

    url: Annotated[
        list[str] | None,
        Option(
            "--url",
            "-u",
            metavar="URL",
            envvar="FASTNN_URL",
            help="A running server; repeat for replicas. Left out, a local Triton is started.",
        ),
    ] = None
    model_version: Annotated[
        str | None, Option(metavar="N", help="The model's version. Left out, the server's choice.")
    ] = None
    input_name: Annotated[
        list[str] | None,
        Option(metavar="OURS=THEIRS", help="The model's name for an input; repeatable."),
    ] = None
    output_name: Annotated[
        list[str] | None,
        Option(metavar="OURS=THEIRS", help="The model's name for an output; repeatable."),
    ] = None
    header: Annotated[
        list[str] | None,
        Option(
            "--header",
            "-H",
            metavar="'NAME: VALUE'",
            help="A header to send; repeatable. @FILE reads them from a file, one a line.",
        ),
    ] = None
    ca_file: Annotated[
        Path | None, Option(metavar="FILE", help="A private CA's certificate, as PEM.")
    ] = None
    cert_file: Annotated[
        Path | None, Option(metavar="FILE", help="A client certificate, as PEM.")
    ] = None
    key_file: Annotated[
        Path | None, Option(metavar="FILE", help="The client certificate's key.")
    ] = None
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="The longest wait for one answer.")
    ] = None
    device: DeviceFlag = "cpu"

    def __post_init__(self) -> None:
        if self.url and self.device != "cpu":
            raise InputError("--device is for the local Triton: a server at --url has its own")
        if not self.url and (self.header or self._tls_files()):
            raise InputError("--header, --ca-file, --cert-file and --key-file need --url")
        for name, path in self._tls_files().items():
            if not path.is_file():
                raise InputError(f"--{name}-file: there is no file {path}")
        if self.timeout is not None and not self.timeout > 0:
            raise InputError("--timeout must be more than 0 seconds")
        self._names()

    @contextmanager
    def open(
        self,
        model: "str | LocalModel",
        *,
        protocol: Literal["http", "grpc"] = "http",
        task: str | None = None,
        trust_remote_code: bool = False,
        allow_image_urls: bool = False,
    ) -> Iterator["FastNNClient"]:
        """Give a client for `model`, at `--url` or else on a private server that ends with it."""
        with ExitStack() as stack:
            urls = self.url
            if not urls:
                from fastnn_client._serving.resolve import serve_model

                server, model = stack.enter_context(
                    serve_model(
                        model,
                        task=task,
                        version=self.model_version,
                        device=self.device,
                        trust_remote_code=trust_remote_code,
                        allow_image_urls=allow_image_urls,
                    )
                )
                urls = [server.grpc_url if protocol == "grpc" else server.http_url]
            yield stack.enter_context(self.client(str(model), urls))

    def client(self, model: str, urls: list[str]) -> "FastNNClient":
        """Build a client that follows the flags."""
        from fastnn_client._clients.blocking import FastNNClient
        from fastnn_client._protocol.endpoint import TLS

        options: dict[str, Any] = self._names()
        if self.model_version:
            options["model_version"] = self.model_version
        if self.header:
            options["headers"] = self._headers()
        if files := self._tls_files():
            options["tls"] = TLS(**files)
        if self.timeout is not None:
            options["timeout"] = self.timeout
        return FastNNClient(urls[0] if len(urls) == 1 else urls, model, **options)

    def with_names_of(self, model: str) -> "Connection":
        """A copy with only those renamings that apply to another model at `--url`."""
        with replace(self, input_name=None, output_name=None).open(model) as client:
            names = {tensor.name for tensor in (*client.spec.inputs, *client.spec.outputs)}
        inputs, outputs = (
            [f"{ours}={theirs}" for ours, theirs in pairs.items() if theirs in names]
            for pairs in self._names().values()
        )
        return replace(self, input_name=inputs, output_name=outputs)

    def _names(self) -> dict[str, Any]:
        return {
            "input_names": name_value_pairs(self.input_name, "--input-name", "input_ids=input__0"),
            "output_names": name_value_pairs(self.output_name, "--output-name", "logits=output__0"),
        }

    def _tls_files(self) -> dict[str, Any]:
        files = {"ca": self.ca_file, "cert": self.cert_file, "key": self.key_file}
        return {name: path for name, path in files.items() if path}

    def _headers(self) -> dict[str, str]:
        headers = {}
        for given in self.header or ():
            lines = [given]
            if given.startswith("@"):
                lines = Path(given[1:]).read_text("utf-8-sig", errors="replace").splitlines()
            for line in filter(str.strip, lines):
                name, colon, value = line.partition(":")
                if not colon:
                    # The line is not shown, as it may be a bare token.
                    raise InputError("--header takes 'NAME: VALUE', and one has no colon")
                headers[name.strip()] = value.strip()
        return headers
