"""Generates edge-case media that the available encoders cannot write, by editing packets and MP4 boxes."""

import re
import struct
from fractions import Fraction

import av
import numpy as np

from tests.support.media import create_indexed_frames, write_video


def remux_video(source_path, path, transform_packets=lambda packets: packets, muxer=None):
    """Remux the video stream of `source_path` to `path`, and return `path`.

    `transform_packets` maps the list of input packets to the list of packets to write.
    """
    with (
        av.open(str(source_path)) as input_container,
        av.open(str(path), "w", options=muxer or {}) as output_container,
    ):
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        for packet in transform_packets([packet for packet in input_container.demux(video=0) if packet.size]):
            packet.stream = stream
            output_container.mux(packet)
    return path


def copy_packet(packet, data=None, timestamp_offset=0, is_keyframe=None):
    """Return a copy of `packet` shifted by `timestamp_offset`, with optional `data` and `is_keyframe`."""
    new_packet = av.Packet(bytes(packet) if data is None else data)
    new_packet.pts = packet.pts + timestamp_offset
    new_packet.dts = packet.dts + timestamp_offset
    new_packet.duration = packet.duration
    new_packet.time_base = packet.time_base
    new_packet.is_keyframe = packet.is_keyframe if is_keyframe is None else is_keyframe
    return new_packet


def corrupt_packets(path, packet_slice):
    """Overwrite the packets of `path` that `packet_slice` selects with 0xFF bytes, in place."""
    with av.open(str(path)) as container:
        byte_ranges = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
    data = bytearray(path.read_bytes())
    for start, size in byte_ranges[packet_slice]:
        data[start : start + size] = b"\xff" * size
    path.write_bytes(data)


def write_false_key_frame_video(path, frame_index):
    """Write an MPEG-4 video whose frame `frame_index` is an Xvid placeholder: a not-coded I-VOP."""
    frames = create_indexed_frames(100)
    source_path = write_video(
        path.with_stem("plain"),
        frames[:frame_index] + frames[frame_index + 1 :],
        codec="mpeg4",
        options={"g": "600", "sc_threshold": "1000000000"},
    )

    def insert_placeholder(packets):
        time_increment_bits = f"{(frame_index - 1) % 25:05b}"
        placeholder = b"\0\0\1\xb6" + int(f"0001{time_increment_bits}1001111", 2).to_bytes(2)
        return [
            *packets[:frame_index],
            copy_packet(packets[frame_index], placeholder, is_keyframe=True),
            *(copy_packet(packet, timestamp_offset=1) for packet in packets[frame_index:]),
        ]

    return remux_video(source_path, path, insert_placeholder)


def write_parameter_change_video(path, in_side_data):
    """Write an H.264 video whose profile changes after 30 frames.

    The new parameter sets occur once: as packet side data if `in_side_data`, and otherwise in-band.
    """
    segment_paths = [
        write_video(
            path.with_name(f"{profile}.mp4"), frames, options={"g": "10", "bf": "0", "profile": profile}
        )
        for profile, frames in (
            ("high", create_indexed_frames(30)),
            ("baseline", create_indexed_frames(100)[30:]),
        )
    ]
    with av.open(str(segment_paths[1])) as container:
        extradata = container.streams.video[0].codec_context.extradata
        second_segment_packets = [
            copy_packet(packet, timestamp_offset=30 * packet.duration)
            for packet in container.demux()
            if packet.size
        ]
    if in_side_data:
        side_data = av.packet.PacketSideData(
            av.packet.packet_sidedata_type_from_literal("new_extradata"), len(extradata)
        )
        side_data.update(extradata)
        second_segment_packets[0].set_sidedata(side_data)
    else:
        sps_end_offset = 8 + int.from_bytes(extradata[6:8])
        pps_offset = sps_end_offset + 3
        pps_size = int.from_bytes(extradata[sps_end_offset + 1 : pps_offset])
        parameter_sets = (extradata[8:sps_end_offset], extradata[pps_offset : pps_offset + pps_size])
        in_band_prefix = b"".join(len(nal_unit).to_bytes(4) + nal_unit for nal_unit in parameter_sets)
        first_packet = second_segment_packets[0]
        second_segment_packets[0] = copy_packet(first_packet, in_band_prefix + bytes(first_packet))
    return remux_video(segment_paths[0], path, lambda packets: packets + second_segment_packets)


def write_palette_video(path):
    """Write 100 indexed frames to `path` as raw video in the pal8 pixel format."""
    palette = np.zeros((256, 4), np.uint8)
    palette[:, 0], palette[1] = 255, 255
    with av.open(str(path), "w") as container:
        stream = container.add_stream("rawvideo", 25, width=96, height=64, pix_fmt="pal8")
        for pixels in create_indexed_frames(100):
            indices = (pixels[..., 0] > 0).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray((indices, palette), "pal8")))
    return path


def _encode_exp_golomb(*values):
    """Return the concatenated unsigned Exp-Golomb codes of `values` as a bit string."""
    return "".join(f"{value + 1:0{2 * (value + 1).bit_length() - 1}b}" for value in values)


def _build_nal_unit(header, *fields):
    """Return an Annex B NAL unit from a `header` byte and `fields` (bit strings or aligned bytes)."""
    bits = ""
    for field in (*fields, "1"):
        bits += (
            field
            if isinstance(field, str)
            else "0" * (-len(bits) % 8) + "".join(f"{byte:08b}" for byte in field)
        )
    payload = int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))
    return b"\0\0\0\1" + bytes([header]) + re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", payload)


def write_field_coded_video(path, frame_count=30):
    """Write an H.264 video with one packet per field, as camcorders do, using PCM macroblocks."""
    sps = _build_nal_unit(
        0x67, bytes([77, 0, 30]), _encode_exp_golomb(0, 0, 2, 1), "0", _encode_exp_golomb(5, 1), "00100"
    )
    pps = _build_nal_unit(
        0x68,
        _encode_exp_golomb(0, 0),
        "00",
        _encode_exp_golomb(0, 0, 0),
        "000",
        _encode_exp_golomb(0, 0, 0),
        "100",
    )
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 25, width=96, height=64)
        for frame_index, pixels in enumerate(create_indexed_frames(frame_count)):
            for bottom_field_flag in (0, 1):
                is_keyframe = frame_index % 10 == 0 and not bottom_field_flag
                luma = np.where(pixels[bottom_field_flag::2, :, 0], 235, 16).astype(np.uint8)
                macroblocks = [
                    luma[y : y + 16, x : x + 16].tobytes() + b"\x80" * 128
                    for y in (0, 16)
                    for x in range(0, 96, 16)
                ]
                # An I slice, or a P slice with no skipped or inter-predicted macroblocks.
                slice_header = (
                    _encode_exp_golomb(0, 7 if is_keyframe else 5, 0)
                    + f"{frame_index % 10:04b}1{bottom_field_flag}"
                )
                fields = [
                    slice_header + (_encode_exp_golomb(frame_index) + "00" if is_keyframe else "000"),
                    _encode_exp_golomb(0, 1),
                ]
                for macroblock in macroblocks:
                    fields += [
                        _encode_exp_golomb(25) if is_keyframe else _encode_exp_golomb(0, 30),
                        macroblock,
                    ]
                packet = av.Packet(
                    (sps + pps) * is_keyframe + _build_nal_unit(0x65 if is_keyframe else 0x61, *fields)
                )
                packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 50), is_keyframe
                packet.pts = packet.dts = 2 * frame_index + bottom_field_flag
                container.mux(packet)
    return path


def add_mp4_box(path, parent_types, box, replaced_type=None):
    """Append `box` (type and payload) to the innermost of the nested MP4 boxes `parent_types`.

    If `replaced_type` is set, `box` replaces the child of that type. The file at `path` is edited in place,
    and its moov box must follow the media data.
    """
    data = bytearray(path.read_bytes())
    offset, box_offsets = data.rindex(b"moov") - 1, []
    for box_type in [*parent_types, *filter(None, [replaced_type])]:
        offset = data.index(box_type, offset + 1)
        box_offsets.append(offset - 4)
    last_box_offset = box_offsets[-1]
    last_box_size = int.from_bytes(data[last_box_offset : last_box_offset + 4])
    end_offset = last_box_offset + last_box_size
    removed_size = last_box_size if replaced_type else 0
    added_size = len(box) + 4
    data[end_offset - removed_size : end_offset] = added_size.to_bytes(4) + box
    for box_offset in box_offsets[: len(parent_types)]:
        parent_size = int.from_bytes(data[box_offset : box_offset + 4])
        data[box_offset : box_offset + 4] = (parent_size + added_size - removed_size).to_bytes(4)
    path.write_bytes(data)
    return path


def write_edit_list_video(path, edits, **options):
    """Write an MP4 with an edit list to `path`, and return `path`.

    Each of `edits` is (first frame index, frame count). An index of None denotes an empty edit.
    """
    write_video(path, create_indexed_frames(100), muxer={"movie_timescale": "1000"}, **options)
    data = path.read_bytes()
    (media_time,) = struct.unpack_from(">i", data, data.rindex(b"elst") + 16)
    entries = [
        struct.pack(
            ">IiI",
            40 * frame_count,
            -1 if first_frame_index is None else media_time + 512 * first_frame_index,
            1 << 16,
        )
        for first_frame_index, frame_count in edits
    ]
    return add_mp4_box(
        path, [b"moov", b"trak", b"edts"], b"elst" + len(entries).to_bytes(8) + b"".join(entries), b"elst"
    )
