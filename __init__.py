"""InstantStyle-Plus for ComfyUI."""

WEB_DIRECTORY = "js"


async def comfy_entrypoint() -> object:
    # Imported late: the command line imports this package where there is no ComfyUI.
    from .nodes import Extension

    return Extension()
