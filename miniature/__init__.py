"""A small trained SDXL-shaped model set. As a custom node pack, it loads that set into ComfyUI."""


async def comfy_entrypoint() -> object:
    # Imported late: the trainer imports this package where there is no ComfyUI.
    from .loaders import Extension

    return Extension()
