"""The methods' maths on plain tensors. Imports no ComfyUI."""
