"""FedTPG (Qiu et al., ICLR 2024): prompts for a frozen CLIP, generated from class names."""
