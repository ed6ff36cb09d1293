"""FedAvg (McMahan et al., 2017). It lives in ffscil.maths, where the harness and the studies can use it too."""

from ffscil.maths import fed_avg as fed_avg
