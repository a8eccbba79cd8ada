"""Every setting, with its default and the line that documents it.

`auto` is replaced once the data is known, in `training/setup/auto.py`.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetPydanticSchema

from muskox.config import names, values
from muskox.config.options import check_storable, short_value
from muskox.config.values import AUTO, Flag, Listed, Number, Share, Whole, one_of, read

SUITES = ("quick", "standard", "fatcc", "flats")
NORMS = ("linf", "l2", "patch", "l0")
MAX_CLIENTS = 100_000
MOST_MASKED = 256  # the time to unmask grows with the square of the sites
MOST_CONFIG = 100_000
_ROMAN = {"1": "I", "2": "II"}

Auto = Annotated[Literal["auto"], read(values.lowered)]
All = Annotated[Literal["all"], read(values.lowered)]
Off = Annotated[Literal["none"], read(lambda value: values.lowered(str(value)))]
Text = Annotated[str, AfterValidator(str.strip)]
Weight = Annotated[Number, Field(ge=0, le=1e6)]
Clients = Annotated[Whole, Field(ge=1, le=MAX_CLIENTS)]
Count = Annotated[Whole, Field(ge=0, le=1_000_000)]
Options = Annotated[dict[str, Any], read(check_storable)]  # for the section's plug-in
Window = list[float | Literal["own"]] | Literal["auto", "none"]
Widths = Annotated[list[Annotated[Whole, Field(ge=1, le=4096)]], Field(min_length=4, max_length=4)]
Radius = Annotated[float, read(lambda value: values.radius(value, "l2"))]
TrainingRadius = Annotated[float, read(values.training_radius)]
# A `Literal` whose words may be typed as `one_of` takes them.
Word = Annotated[
    values.T,
    GetPydanticSchema(lambda kind, make: make(Annotated[kind, read(one_of(*get_args(kind)))])),
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )


class MethodSection(Section):
    """`objective.alpha` is short for `objective.options.alpha` of a built-in method that has it."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[Any, read(short_value)]] = Field(init=False)


if TYPE_CHECKING:
    # mypy knows this one, and checks each change against the section's fields.
    from dataclasses import replace as replace
else:

    def replace(section, /, **changes):
        """A checked copy with these changes."""
        given = {name: getattr(section, name) for name in section.model_fields_set}
        return type(section).model_validate(given | changes)


class DataSettings(Section):
    source: str = "sample"
    """A data set's name, a folder of images, an .npz file or a CSV."""
    labels: Text = AUTO
    """The table that gives the labels, or none. auto looks beside the pictures."""
    columns: Annotated[list[str], read(values.column_roles)] = Field(default=[])
    """Its columns, where their headers do not tell: file, label, site, part or group=HEADER."""
    group: Annotated[str, Field(max_length=200), read(lambda value: str(value).strip())] = AUTO
    """What stays on one side of every split: a column, a folder level, a pattern, or none."""
    classes: Annotated[list[str], read(values.class_list)] = Field(default=[])
    """The classes, in the order of the model's outputs. NAME|ALIAS gives other spellings."""
    window: Annotated[Window, read(values.pixel_window)] = AUTO
    """The values of a deep picture that become black and white, such as [0, 4095]."""
    share: values.SomeShare = 1.0
    """The share of the training set to use."""
    validation: Annotated[Number, Field(ge=0, le=0.9)] = 0.1
    """Validation images, as a share of those used. Taken from unused images first."""
    test: Annotated[Number, Field(gt=0, le=0.9)] = 0.2
    """The share held out for testing, where the data has no test part."""
    draw: Word[Literal["auto", "hash", "exact"]] = AUTO
    """hash holds out so that a new image moves no other. exact keeps to the shares to the image."""
    group_duplicates: Flag = True
    """Keep near duplicates in a folder on one side of these splits."""
    split: Word[Literal["auto", "iid", "dirichlet", "shards", "quantity", "folders"]] = AUTO
    """How clients get their images: iid, dirichlet, shards, quantity, or folders (by site)."""
    dirichlet: Annotated[Number, Field(ge=1e-4, le=1e6)] = 0.5
    """The Dirichlet concentration. Lower is more skewed."""
    shards: Annotated[Whole, Field(ge=1, le=10_000)] = 2
    """shards: how many runs of images, sorted by label, each client gets."""
    channels: Annotated[int, read(one_of("1", "3"))] | Auto = AUTO
    """1 for grey, 3 for colour."""
    pad: Flag | Auto = False
    """Keep each picture's shape, on black; or stretch it. auto keeps it where shapes differ."""
    labelled: Flag = True
    """false reads no classes from a folder, and holds nothing out. It is for an embedder."""


class ModelSettings(Section):
    name: Annotated[str, read(names.make_speller("model.name"))] = AUTO
    """cnn, resnet18, wrn-28-10, any timm model, OWNER/NAME on the hub, or a plug-in."""
    pretrained: Flag | Auto = AUTO
    """Start from the weights that timm or the hub has for it."""
    start: Text = "none"
    """A run, a file of weights, or hf://OWNER/NAME/FILE. A run's classes are matched by name."""
    enlarge: Annotated[Number, Field(ge=1 / 16, le=32)] | Auto = AUTO
    """Resize the images by this factor inside the model, so that eps stays on your pixels."""
    patch: Annotated[Whole, Field(ge=1, le=256)] | Auto = AUTO
    """The size inside the model is rounded up to a multiple of this. auto is a ViT's patch."""
    stages: Annotated[Whole, Field(ge=1, le=4)] | Auto = AUTO
    """How many of its four stages a timm ResNet or ConvNeXt keeps."""
    blocks: Annotated[Whole, Field(ge=0, le=1000)] = 0
    """How many blocks the last of those stages keeps, where that is not the fourth. 0 keeps all."""
    freeze: Annotated[list[Annotated[Text, read(str)]], Listed] = Field(default=[])
    """The parts that do not train: such as layer1 or blocks.[0-5]; body; or matrices."""
    head: Word[Literal["auto", "linear", "cosine", "flat", "unit"]] = AUTO
    """linear; cosine, for an embedding; flat, for aligned images; or unit, for small logits."""
    widths: Annotated[Widths, Listed] | Auto = AUTO
    """The CNN's two convolutions and two hidden layers."""
    small_stem: Flag | Auto = AUTO
    """Start a ResNet with a 3x3 convolution and no pooling, for small images."""
    zero_init: Flag = True
    """Start each block of a new timm ResNet as the identity. false is torchvision's start."""
    mean: Annotated[list[Share], Listed] | Auto = AUTO
    """Subtracted from the pixels inside the model: one value, or one for each channel."""
    std: Annotated[list[Annotated[Number, Field(gt=0, le=1e3)]], Listed] | Auto = AUTO
    """Divides the pixels inside the model."""
    config: Annotated[str, Field(max_length=MOST_CONFIG)] = AUTO
    """The architecture of an embedder or a model from the hub, as JSON. Others have none."""
    adviser: Annotated[str, Field(max_length=200, pattern=r"^(timm/)?[\w.-]+$")] = "none"
    """A timm model that stays frozen, and gets a linear head in round 1, for --trade; or none."""
    options: Options = Field(default={})


class TrainingSettings(Section):
    optimizer: Word[Literal["auto", "sgd", "adamw", "muon"]] = AUTO
    """sgd or adamw, afresh at a client each round; or muon, at the server, on their gradients."""
    lr: Annotated[Number, Field(gt=0, le=1e30)] | Auto = AUTO
    """The learning rate."""
    lr_schedule: Word[Literal["constant", "cosine", "step"]] = "cosine"
    """constant, cosine decay over the rounds, or step."""
    milestones: Annotated[list[Share], Listed] = Field(default=[0.5, 0.75])
    """step: the shares of the rounds after which the rate falls to a tenth."""
    momentum: Annotated[Number, Field(ge=0, le=0.999)] = 0.9
    """SGD's or Muon's momentum, or AdamW's first beta."""
    weight_decay: Weight | Auto = 0.0
    """Weight decay. auto is 0.1 under AdamW, and none under SGD."""
    clip: Weight = 2.0
    """The largest gradient norm. 0 switches clipping off."""
    batch_size: Annotated[Whole, Field(ge=1, le=65_536)] = 32
    """Images in a batch."""
    epochs: Annotated[Whole, Field(ge=1, le=10_000)] | Auto = AUTO
    """Passes over a client's images in one round."""
    fraction: values.SomeShare | Auto = 1.0
    """The share of a client's images that one round uses. The next round takes the next ones."""
    steps: Count = 0
    """Batches that every client trains on in one round, in place of epochs. 0 goes by epochs."""
    batch_norm: Word[Literal["auto", "batch", "fixed"]] = "batch"
    """Whether BatchNorm goes by each batch, or keeps the statistics that the model began with."""
    shift: Annotated[Whole, Field(ge=0, le=256)] | Auto = AUTO
    """Move each image by up to this many pixels, at random."""
    warp: Annotated[Number, Field(ge=0, le=256)] = 0.0
    """Bend each image smoothly, by up to this many pixels, at random."""
    flip: Flag | Auto = False
    """Mirror half of the images. auto does, if the adviser finds that it changes no class."""
    light: Share = 0.0
    """The share of the images that get another light and contrast. Half as many get blurred."""
    dim: Share | Auto = 0.0
    """The share that lose light and contrast, and as much of their attack. auto is 0.3 at 8/255."""
    jitter: Share = 0.0
    """Vary each image's light, colour, zoom and tilt at random, this strongly."""


class ObjectiveSettings(MethodSection):
    name: Annotated[str, read(names.make_speller("objective.name"))] = "fedpgd"
    """What a client minimises: a built-in objective, such as fatcc, or a plug-in."""
    prior: Flag = True
    """Add the log of the client's class prior to the logits in training, the attack included."""
    floor: Annotated[Number, Field(ge=0, le=0.5)] | Auto = AUTO
    """Lift the last bias of a class until the model finds this share of it. 0 lifts none."""
    proximal: Weight = 0.0
    """FedProx's mu: the pull towards the global weights, under any objective."""
    options: Options = Field(default={})


class AttackSettings(MethodSection):
    name: Annotated[str, read(names.make_speller("attack.name"))] = AUTO
    """The training attack: a built-in one, such as pgd or nfgsm, or a plug-in."""
    eps: TrainingRadius | Auto = AUTO
    """How far each pixel may move, on a scale of 0 to 1."""
    steps: Annotated[Whole, Field(ge=1, le=1000)] | Auto = AUTO
    """Steps of an attack that takes several."""
    step: TrainingRadius | Auto = AUTO
    """The size of a step. fgsm always takes eps."""
    ramp: Count | Auto = AUTO
    """Rounds over which eps and the step grow to their full size. auto is a share of the rounds."""
    lower: Flag | Auto = False
    """Lower an eps that leaves no useful model on validation images. auto keeps one you set."""
    options: Options = Field(default={})


class ServerSettings(MethodSection):
    aggregator: Annotated[str, read(names.make_speller("server.aggregator"))] = "fedavg"
    """How updates are combined: a built-in rule, such as sfat, or a plug-in."""
    clip: Annotated[Number, Field(ge=0.5, le=1000)] | Off = 1.25
    """The longest change of a client, as a multiple of the last round's median; or none."""
    momentum: Annotated[Number, Field(ge=0, le=0.999)] = 0.0
    """The share of the last round's move that is added to this one's."""
    average: Annotated[Number, Field(ge=0, le=0.9999)] = 0.0
    """Make the model an average of the global weights, which decays by this each round."""
    compress: Flag | Auto = AUTO
    """Send under a quarter of the bytes. auto does in a masked federation, and in no simulation."""
    options: Options = Field(default={})


class ScheduleSettings(Section):
    sampled: Clients | All | Auto = "all"
    """Clients that train in each round (FLATS's n). auto lets up to 10 take turns, one a round."""
    n_a: Annotated[Whole, Field(ge=0, le=MAX_CLIENTS)] | All = "all"
    """Clients that train adversarially."""
    method: Annotated[Word[Literal["I", "II"]], read(lambda v: _ROMAN.get(str(v), v))] = "I"
    """I draws them from each round's clients. II draws them once, from all clients."""
    abr: Share = 1.0
    """The share of an adversarial client's images that is attacked."""
    abr_mode: Word[Literal["batches", "images"]] = "batches"
    """batches attacks the last batches of each epoch. images attacks a part of each batch."""


class CorruptionSettings(Section):
    kind: Word[Literal["none", "resolution", "eyes", "dark", "bright"]] = "none"
    """What is wrong with some clients' images: none, resolution, eyes, dark or bright."""
    clients: Clients = 2
    """How many clients it hits."""
    strength: Annotated[Number, Field(gt=0, le=255)] | Auto = AUTO
    """The share of the side that is kept, the share of rows blanked, or the brightness factor."""
    redraw: Flag = False
    """Choose those clients anew in each round."""


class HostileSettings(Section):
    kind: Word[Literal["none", "labels", "scaled", "flipped", "backdoor"]] = "none"
    """What some simulated clients do to the others: none, labels, scaled, flipped or backdoor."""
    clients: Clients = 1
    """How many they are."""
    scale: Annotated[Number, Field(gt=0, le=1e6)] = 5.0
    """scaled, flipped and backdoor: the factor on such a client's change to the weights."""
    target: Count = 0
    """backdoor: the class that the trigger asks for, counted from 0."""


class EvaluationSettings(Section):
    suite: Annotated[str, read(one_of(*SUITES, "none"))] = "quick"
    """The attacks that score the final model: quick, standard, fatcc, flats or none."""
    on: Word[Literal["test", "validation"]] = "test"
    """The images that score it. Use validation while you tune."""
    samples: Annotated[Whole, Field(ge=1, le=100_000_000)] | Auto = AUTO
    """Images to attack. All of them are scored clean."""
    eps: Radius | Auto = AUTO
    """The eps of the suite. auto is the training attack's."""
    norm: Annotated[str, read(one_of(*NORMS))] = "linf"
    """linf, l2, patch (eps is its share of each side) or l0 (eps is a number of pixels)."""
    attacks: Annotated[list[Annotated[str, read(names.make_speller(names.SCORING))]], Listed] = (
        Field(default=[])
    )
    """Attacks to run, each alone, in place of the suite's."""
    step: Radius | Auto = AUTO
    """The step of BIM, PGD-40, Jitter and plug-ins. auto is training's, up to a quarter of eps."""
    queries: Annotated[Whole, Field(ge=1, le=1_000_000)] | Auto = AUTO
    """The query budget of Square, where it runs alone."""
    surrogate: str = AUTO
    """Where transfer attacks are made: a run folder, alexnet, a timm model's name, or none."""
    augment: Annotated[list[Word[Literal["bright", "dark"]]], Listed] = Field(default=[])
    """Add bright or dark copies of the images (FLATS's augmented test sets)."""
    every: Count = 1
    """Rounds between the points of the learning curves. 0 switches them off."""
    last: Annotated[Whole, Field(ge=1, le=1_000_000)] = 1
    """Keep the weights of this many of the last rounds, and run the suite on each."""
    alone: Flag = False
    """Also train each site alone, and compare the two on that site's own test images."""
    options: Options = Field(default={})

    def asked(self) -> dict[str, Any]:
        """What decides an evaluation. Files are named by it, so it leaves out unused additions."""
        unused = ["options"] * (not self.options) + ["step"] * (self.step == AUTO)
        return self.model_dump(exclude={"every", "last", "alone", *unused})


class PrivacySettings(Section):
    secure_aggregation: Flag | Auto = AUTO
    """Mask what sites send, so that a coordinator learns only sums. auto does wherever it can."""
    min_sites: Annotated[Whole, Field(ge=2, le=MOST_MASKED)] = 2
    """The fewest sites whose sum may be unmasked. It is over two thirds of them in any case."""
    majority: Flag = False
    """Unmask a sum of over half of the sites. Then none may side with the coordinator."""
    epsilon: Annotated[Number, Field(ge=0.1, le=1000)] | Off = "none"
    """Differential privacy: what the run may spend at each client."""
    delta: Annotated[Number, Field(ge=1e-12, le=0.1)] = 1e-5
    """The chance that epsilon does not hold. Keep it below one over a client's images."""
    unit: Word[Literal["group", "image"]] = "group"
    """What epsilon protects: a group, such as a patient, where there are any; or an image."""
    clip: values.Positive = 1.0
    """The largest norm of one image's gradient."""

    @property
    def masks(self) -> bool:
        return self.secure_aggregation is True

    @property
    def adds_noise(self) -> bool:
        return self.epsilon != "none"


class ReportSettings(Section):
    images: Flag | Auto = AUTO
    """Put a few test images into the run folder and its report. auto does for a public data set."""
    counts: Flag | Auto = AUTO
    """true shows the coordinator this site's own test results. auto adds them to a masked sum."""
    tensorboard: Flag = False
    """Also write each round's metrics to tensorboard/ in the run folder."""


class Settings(Section):
    rounds: Annotated[Whole, Field(ge=1, le=1_000_000)] = 30
    """Rounds of training, and the length of the learning-rate schedule."""
    clients: Clients | Auto = AUTO
    """The number of clients. auto is 5, or one for each site."""
    seed: Annotated[Whole, Field(ge=0, le=2**63 - 1)] = 0
    """Decides the splits, the first weights and every other random choice."""
    image_size: Annotated[list[int] | Auto, read(values.height_and_width)] = AUTO
    """Images are resized to this: one side, or [height, width]."""
    device: Annotated[str, read(values.device_name)] = AUTO
    """cpu, cuda, cuda:N or mps. auto takes a GPU when there is one."""
    precision: Word[Literal["auto", "float32", "int16", "bfloat16"]] = AUTO
    """float32; int16, which a CPU uses in attacks alone; or bfloat16, for training too."""
    backend: Word[Literal["tuned", "eager", "ray"]] = "tuned"
    """tuned; eager: plain PyTorch, one client at a time; or ray: on a Ray cluster."""
    workers: Annotated[Whole, Field(ge=1, le=1024)] | Auto = AUTO
    """Clients that train at the same time. It does not change the result."""
    threads: Annotated[Whole, Field(ge=1, le=1024)] | Auto = AUTO
    """CPU threads for each of them. It can change the last bits of the result."""

    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    objective: ObjectiveSettings = Field(default_factory=ObjectiveSettings)
    attack: AttackSettings = Field(default_factory=AttackSettings)
    server: ServerSettings = Field(default_factory=ServerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    corruption: CorruptionSettings = Field(default_factory=CorruptionSettings)
    hostile: HostileSettings = Field(default_factory=HostileSettings)
    privacy: PrivacySettings = Field(default_factory=PrivacySettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    report: ReportSettings = Field(default_factory=ReportSettings)

    @property
    def shares_prior(self) -> bool:
        """Gradients add up to the pooled images' own only if all clients go by one prior."""
        is_pooled = self.training.optimizer == "muon" or self.privacy.adds_noise
        return is_pooled and self.objective.prior

    @property
    def samples_by_rate(self) -> bool:
        """Whether `training.fraction` is each image's or group's chance to be in a noisy step."""
        return self.privacy.adds_noise and self.training.fraction != 1

    @property
    def sends_counts(self) -> bool:
        return not self.privacy.adds_noise if self.report.counts == AUTO else self.report.counts
