//! What a program needs of a card besides compute: graphics, and the video engines.

use crate::frameworks::Program;
use crate::frameworks::Sign::{
    self, Argument, Flag, FlagHas, Image, Publisher, Runs, Variable, VariableHas,
};

const CAPABILITIES: &str = "NVIDIA_DRIVER_CAPABILITIES";

#[rustfmt::skip]
const GRAPHICS: &[Sign] = &[
    VariableHas(CAPABILITIES, "graphics"), VariableHas(CAPABILITIES, "display"),
    // EGL
    VariableHas("MUJOCO_GL", "egl"), VariableHas("PYOPENGL_PLATFORM", "egl"), VariableHas("QT_QPA_PLATFORM", "eglfs"),
    VariableHas("EGL_PLATFORM", "device"), VariableHas("__EGL_VENDOR_LIBRARY_FILENAMES", "nvidia"),
    VariableHas("VTK_DEFAULT_OPENGL_WINDOW", "vtkeglrenderwindow"),
    Variable("EGL_DEVICE_ID"), Variable("MUJOCO_EGL_DEVICE_ID"), FlagHas("--use-gl", "egl"), FlagHas("--use-angle", "egl"),
    // OpenGL on an X server
    VariableHas("__GLX_VENDOR_LIBRARY_NAME", "nvidia"), Variable("__NV_PRIME_RENDER_OFFLOAD"), Variable("VGL_DISPLAY"),
    Runs("vglrun"), Runs("Xorg"), Runs("nvidia-xconfig"), Runs("glxgears"), Runs("glxinfo"), Runs("eglinfo"), Runs("glmark2*"),
    Image("opengl"), Image("cudagl"), Publisher("selkies-project"),
    // Vulkan
    VariableHas("VK_ICD_FILENAMES", "nvidia"), VariableHas("VK_DRIVER_FILES", "nvidia"), VariableHas("WGPU_BACKEND", "vulkan"),
    Runs("vulkaninfo"), Runs("vkcube"), Image("vulkan"), Flag("-vulkan"),
    FlagHas("--use-angle", "vulkan"), FlagHas("-hwaccel", "vulkan"), FlagHas("-init_hw_device", "vulkan"),
    // Renderers and simulators
    Runs("blender"), Image("blender"), Runs("pvserver"), Runs("pvbatch"), Flag("--headless-rendering"),
    Image("isaac-sim"), Image("isaac-lab"), Runs("isaaclab.sh"), Runs("isaac-sim.*"), Publisher("omniverse"),
    Publisher("carlasim"), Runs("CarlaUE*"), Flag("-RenderOffScreen"),
];

#[rustfmt::skip]
const ENCODING: &[Sign] = &[
    Argument("nvenc"),
    Argument("nvh264enc"), Argument("nvh265enc"), Argument("nvav1enc"), Argument("nvcudah264enc"), Argument("nvcudah265enc"),
    Argument("nvv4l2h264enc"), Argument("nvv4l2h265enc"),
    Runs("NVEncC*"), Runs("nvencc"), FlagHas("--encoder", "nvenc"),
];

#[rustfmt::skip]
const DECODING: &[Sign] = &[
    VariableHas(CAPABILITIES, "video"), VariableHas(CAPABILITIES, "all"),
    Argument("nvdec"), Argument("cuvid"), FlagHas("-hwaccel", "cuda"), FlagHas("-hwaccel", "auto"), FlagHas("-hwaccel", "vdpau"),
    Argument("nvh264dec"), Argument("nvh265dec"), Argument("nvav1dec"), Argument("nvvp9dec"), Argument("nvv4l2decoder"),
    VariableHas("LIBVA_DRIVER_NAME", "nvidia"), VariableHas("VDPAU_DRIVER", "nvidia"),
    VariableHas("OPENCV_FFMPEG_CAPTURE_OPTIONS", "cuvid"),
    Image("deepstream"), Runs("deepstream-*"), Image("ffmpeg"), Image("frigate"),
];

pub fn needs_graphics(program: &Program) -> bool {
    program.shows(GRAPHICS)
}

/// Many pods that only compute ask for this too.
pub fn asks_for_every_capability(program: &Program) -> bool {
    program.shows(&[VariableHas(CAPABILITIES, "all")])
}

pub fn encodes_video(program: &Program) -> bool {
    program.shows(ENCODING)
}

pub fn decodes_video(program: &Program) -> bool {
    program.shows(DECODING)
}
