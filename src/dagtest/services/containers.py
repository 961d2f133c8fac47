"""Pods and containers, which are never started."""

from dagtest.services.service import Service


class Containers(Service):
    pass
