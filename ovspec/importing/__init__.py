"""Turns an OpenVINO graph into a `Model`, for ready-made exports and for bundles that store no ops."""
