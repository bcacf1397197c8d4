"""An Atom or RSS feed of posts."""

from kernelgate.service.sources import feed, versions
from kernelgate.service.sources.http import Visit
from kernelgate.service.watchlist import Source


async def fetch(visit: Visit, source: Source) -> versions.Listing:
    return await feed.read(visit, source, lambda entries: versions.Listing(posts=list(map(feed.post, entries))))
