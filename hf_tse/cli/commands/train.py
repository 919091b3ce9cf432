"""Train a model from a recipe, or resume from the latest checkpoint."""

import argparse
import os
import sys

from ..arguments import DATA_SOURCE_HELP, require_file, require_login


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RECIPE --train_data DATA --output_dir OUT [--eval_data DATA] [--SETTING VALUE ...]"
    parser.epilog = (
        f"DATA is {DATA_SOURCE_HELP}. SETTING is any data or training setting, "
        "such as --max_steps, or a dotted path in the recipe, such as --pretrained.speaker."
    )
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file; it comes first")
    parser.set_defaults(overrides=[])


def run(options: argparse.Namespace) -> None:
    require_file(options.recipe, "recipe")
    overrides = parse_overrides(options.overrides)

    from transformers.utils.logging import disable_progress_bar

    from hf_tse.training.recipe import load_recipe
    from hf_tse.training.run import run_recipe

    # Each checkpoint's progress bar would overwrite the training bar.
    disable_progress_bar()
    recipe = load_recipe(options.recipe, overrides)
    # Only rank 0 pushes, so other machines need no login.
    if recipe.training.get("push_to_hub") and not recipe.training.get("hub_token") and os.getenv("RANK", "0") == "0":
        require_login()
    trainer = run_recipe(recipe)
    if trainer.is_world_process_zero():
        print(f"The model is saved in {trainer.args.output_dir}", file=sys.stderr)


def parse_overrides(arguments: list[str]) -> dict[str, str]:
    """Parse `--name value`, `--name=value`, or `--name` alone for true."""
    overrides: dict[str, str] = {}
    pending_name = None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            name = name.replace("-", "_")
            overrides[name] = value if equals else "true"
            pending_name = None if equals else name
        elif pending_name is None:
            raise ValueError(f"Expected an option such as --max_steps before {argument!r}.")
        else:
            overrides[pending_name], pending_name = argument, None
    return overrides
