"""triton-ascend's additions to the language, served as `triton.language.extra.cann`."""

import importlib.util
import sys

from triton.language import extra

from softnpu._backend.triton.cann import extension, libdevice

_NAME = "triton.language.extra.cann"

if _NAME not in sys.modules and importlib.util.find_spec(_NAME) is None:
    extra.cann = sys.modules[_NAME] = sys.modules[__name__]
    sys.modules.update({f"{_NAME}.extension": extension, f"{_NAME}.libdevice": libdevice})
