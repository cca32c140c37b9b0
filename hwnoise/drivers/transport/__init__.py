"""Byte transports: VISA, Prologix adapters and the board's serial framing."""
