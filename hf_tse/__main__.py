"""`python -m hf_tse` and `accelerate launch -m hf_tse`."""

import sys

from .cli import main

exit_status = main()
# Left to the interpreter's exit, a process group warns, or aborts. After a failure, waiting for the others could hang.
distributed = sys.modules.get("torch.distributed")
if exit_status == 0 and distributed and distributed.is_available() and distributed.is_initialized():
    distributed.destroy_process_group()
raise SystemExit(exit_status)
