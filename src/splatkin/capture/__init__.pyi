from .formats import open_capture as open_capture
from .matte import Matte as Matte
from .model import Capture as Capture
from .model import Frame as Frame
from .model import Stream as Stream
