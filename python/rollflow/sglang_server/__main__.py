"""Starts a private engine, and serves in front of it until either is stopped."""

import sys

from rollflow.errors import InvalidRequest, RollflowError


def main() -> int:
    try:
        from rollflow.sglang_server import _launch

        _launch.serve(sys.argv[1:])
    except ModuleNotFoundError as error:
        print(f"error: {error.name} is missing; install rollflow[sglang]", file=sys.stderr)
        return 1
    except RollflowError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidRequest) else 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
