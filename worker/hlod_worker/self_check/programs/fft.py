"""Programs for the Fourier transforms."""

import numpy as np

from hlod_worker.self_check.program import Program


def _programs(real: str, complex_: str) -> list[Program]:
    return [
        Program(
            f"fft: forward and inverse, of {complex_}",
            f"""
            x = {complex_}[3,12,20] parameter(0)
            out_forward = {complex_}[3,12,20] fft(x), fft_type=FFT, fft_length={{12,20}}
            out_inverse = {complex_}[3,12,20] fft(x), fft_type=IFFT, fft_length={{20}}""",
            lambda x: (np.fft.fft2(x), np.fft.ifft(x)),
        ),
        Program(
            f"fft: from {real}",
            f"""
            x = {real}[5,64] parameter(0)
            out = {complex_}[5,33] fft(x), fft_type=RFFT, fft_length={{64}}""",
            np.fft.rfft,
        ),
        Program(
            f"fft: to {real}",
            f"""
            x = {complex_}[5,33] parameter(0)
            out = {real}[5,64] fft(x), fft_type=IRFFT, fft_length={{64}}""",
            np.fft.irfft,
        ),
    ]


PROGRAMS = [*_programs("f32", "c64"), *_programs("f64", "c128")]
