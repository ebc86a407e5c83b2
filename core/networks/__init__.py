"""Networks, recognised and built from their tensors. Imports no ComfyUI."""
