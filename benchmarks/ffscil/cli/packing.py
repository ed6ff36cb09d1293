"""`ffscil pack`."""

from argparse import Namespace
from importlib.util import find_spec

from ffscil.cli.starting import import_networks
from ffscil.deploy.opening import is_packed, load_model
from ffscil.errors import UserError
from ffscil.io.console import say

ONNX_PACKAGES = ("onnx", "onnx_ir", "onnxruntime", "onnxscript")


def pack(args: Namespace) -> None:
    is_packed(args.model)
    if args.onnx and (missing := [name for name in ONNX_PACKAGES if find_spec(name) is None]):
        raise UserError(f"--onnx needs {', '.join(missing)}. Install the extra: pip install 'ffscil[onnx]'.")
    import_networks()
    from ffscil.deploy.pack import require_free, write_pack

    require_free(args.out)
    model = load_model(args.model, device="cpu")
    if args.onnx:
        say("Exporting to ONNX, which may take a few minutes.")
    write_pack(model, args.out, args.onnx)
    if model.calibration is None:
        say(f"The model has no calibration, which `predict --unknown` needs. {model.why_uncalibrated}")
    if model.description.plugin_source:
        say(
            f"The folder holds no code of the plug-in '{model.description.method}', so `ffscil predict` needs --plugin."
        )
    print(args.out)
