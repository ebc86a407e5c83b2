"""Fetching the real models into a ComfyUI."""

import os
import shutil
from pathlib import Path

import yaml
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers

from . import CommandError, workflows
from .catalogue import MODELS, Model

TAESD = MODELS["taesdxl_decoder.safetensors"]


def needed_by(names: list[str]) -> list[Model]:
    models = [model for name in names for model in workflows.models_in(workflows.load(name))]
    guided = any(model.directory in ("csd", "vgg") for model in models)
    return list(dict.fromkeys(models + [TAESD] * guided))


def _folders(comfyui: Path, directory: str) -> list[Path]:
    """Everywhere that this ComfyUI looks for one kind of model."""
    config = comfyui / "extra_model_paths.yaml"
    sections = (yaml.safe_load(config.read_bytes()) or {}).values() if config.exists() else ()
    return [comfyui / "models" / directory] + [
        comfyui / Path(os.path.expandvars(section.get("base_path", ""))).expanduser() / line
        for section in sections
        if section
        for line in section.get(directory, "").splitlines()
        if line
    ]


def _present(comfyui: Path, model: Model) -> str | None:
    return model.find(
        Path(parent, file).relative_to(folder).as_posix()
        for folder in _folders(comfyui, model.directory)
        for parent, _, files in os.walk(folder, followlinks=True)
        for file in files
    )


def _fetch(model: Model, size: int, version: str, folder: Path) -> None:
    """The partial file is named for the version, so that a changed file is never resumed."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{model.name}.{version[:16]}.part"
    with partial.open("ab") as file:
        http_get(
            hf_hub_url(model.repo, model.file),
            file,
            resume_size=file.tell(),
            headers=build_hf_headers(),
            expected_size=size,
            displayed_filename=model.name,
        )
    partial.rename(folder / model.name)


def copy_from_hub_cache(model: Model, models: Path) -> None:
    """For a throwaway ComfyUI, which should not fetch the model anew each time."""
    try:
        cached = hf_hub_download(model.repo, model.file)
    except Exception as error:  # the hub's client raises errors of several libraries
        raise CommandError(f"Could not get {model.url}: {error}") from error
    (models / model.directory).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(cached, models / model.directory / model.name)


def download(comfyui: Path, models: list[Model], dry_run: bool) -> None:
    if not (comfyui / "models").is_dir():
        raise CommandError(f"{comfyui} has no models folder. Give --comfyui the folder that holds ComfyUI's models/.")
    missing = {}
    try:
        for model in models:
            if found := _present(comfyui, model):
                print(f"    have  {model.directory}/{found}")
                continue
            about = get_hf_file_metadata(hf_hub_url(model.repo, model.file))
            missing[model] = (about.size or 0, "".join(filter(str.isalnum, about.etag or "")))
            print(f"{missing[model][0] / 1e9:5.2f} GB  {model.directory}/{model.name}  from {model.repo}")
        total = sum(size for size, _ in missing.values())
        free = shutil.disk_usage(comfyui / "models").free
        print(f"{total / 1e9:5.2f} GB  to download, {free / 1e9:.0f} GB free", flush=True)
        for model, (size, version) in () if dry_run else missing.items():
            _fetch(model, size, version, comfyui / "models" / model.directory)
    except Exception as error:  # the hub's client raises errors of several libraries
        raise CommandError(
            f"Could not get {model.name}: {error}\nRun the command again to resume, or save {model.url} "
            f"as models/{model.directory}/{model.name}."
        ) from error
