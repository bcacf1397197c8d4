"""The dashboard: pages rendered on the server, which work without their script."""

from fastapi import APIRouter

router = APIRouter(include_in_schema=False)
