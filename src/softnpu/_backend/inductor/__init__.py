"""torch.compile's default backend. Its modules import Inductor, so they load on first use."""
