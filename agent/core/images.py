"""Images for the model. Their bytes are hostile, so they are never decoded on the host."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Image:
    media_type: str
    base64: str

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"
