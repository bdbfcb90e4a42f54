from softnpu._backend.npu.utils import *
