"""The real server with one fault planted in it. Nothing on the serving path imports this."""

LAB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
