"""A write keeps a file's extended attributes and its ACL."""

import os
import struct

from code_agent.tools.builtin import Edit, Write

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
ANY = 2**32 - 1


def acl():
    """The owner and this user may write, and the group may not, though the mask would let it."""
    entries = [(1, 6, ANY), (2, 6, os.getuid()), (4, 0, ANY), (16, 6, ANY), (32, 0, ANY)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *each) for each in entries)


async def test_attributes_and_the_acl_stay(call, folder):
    (file := folder / "a").write_text("one\n")
    os.setxattr(file, "user.origin", b"mine")
    os.setxattr(file, ACCESS, acl())
    await call(Edit, file_path="a", old_string="one", new_string="two")
    assert file.read_text() == "two\n"
    assert (os.getxattr(file, "user.origin"), os.getxattr(file, ACCESS)) == (b"mine", acl())


async def test_a_file_without_an_acl_does_not_gain_its_folders(call, folder):
    (folder / "a").write_text("one\n")
    os.setxattr(folder, DEFAULT, acl())
    for name in "ab":
        await call(Write, file_path=name, content="two\n")
    assert [ACCESS in os.listxattr(folder / name) for name in "ab"] == [False, True]
