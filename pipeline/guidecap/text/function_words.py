"""Articles, common prepositions, conjunctions, pronouns and auxiliary verbs, by `bow.language`.

Stop word lists for search are unsuitable for captions: they include words such as "two", "top" and "fire".
"""

# ruff: noqa: RUF001 - Cyrillic letters are intended

FUNCTION_WORDS = {
    "arabic": "في من على إلى عن مع و أو هو هي هم هذا هذه ذلك تلك التي الذي بينما كان هناك عبر بعض به بها",
    "danish": "af at de den der det en er et for fra han hans har hendes hun i med mens og om på sin sig som "
    "til ved",
    "dutch": "aan bij dat de die dit door een en er haar heeft het hij hun in is met naar of om op te "
    "terwijl uit van voor ze zich zij zijn",
    "english": "a about across against along also am among an and another any are around as at be been being "
    "both but by could did do does during each for from had has have having he her here hers herself him "
    "himself his i if in into is it its itself me my of off on onto or other others our s she so some such "
    "than that the their them themselves then there these they this those through to toward towards upon "
    "very was we were what when where which while who whom whose with within would you your",
    "finnish": "että he hän hänen ja joka jolla jossa jotka kanssa kun mutta ne oli on ovat se sekä sen tai "
    "tämä",
    "french": "à au aux avec c ce ces cette d dans de des du elle elles en est et il ils l la le les leur "
    "leurs ont ou par pendant pour qu que qui s sa se ses son sont sur un une y a",
    "german": "als am an auf aus bei beim das dem den der des die durch ein eine einem einen einer eines er "
    "es für haben hat ihr ihre ihrem ihren ihrer im in ins ist mit oder sein seine seinem seinen seiner sich "
    "sie sind um und vom von während zu zum zur",
    "hungarian": "a aki amely ami az de egy és ez hogy is meg miközben ő ők vagy van vannak",
    "italian": "a ai al all alla alle che con d da dal dalla degli dei del dell della delle di e è ed gli ha "
    "hanno i il in l la le lo loro mentre nel nell nella o per si sono su sua sul sulla suo un una uno",
    "norwegian": "å av de den der det ei en er et for fra han hans har hennes hun i med mens og om på seg "
    "sin som til ved",
    "portuguese": "a à ao as com da das de do dos e é ela ele em enquanto está estão na nas no nos num numa "
    "o os ou para pela pelo por que são se seu sua um uma",
    "romanian": "a al ale are au care cu de din e ea el este în într la lui o pe pentru prin sa sau se și "
    "sunt un unei unui",
    "russian": "а в во для до его ее её есть и из или их к как которая который на о он она они от по с со у "
    "через что это",
    "spanish": "a al con de del e el él ella en es está están hay la las lo los mientras o para por que se "
    "son su sus un una unas uno unos y",
    "swedish": "är att av de den det en ett för från han hans har hennes hon i med medan och om på sig sin "
    "som till vid",
}
# Chinese particles and classifiers. They apply with any `bow.language`, which has no value for Chinese.
FUNCTION_CHARACTERS = "的 了 着 著 在 是 有 和 与 與 及 一 个 個 只 隻 这 這 那 些 它 他 她 们 們 之 被 把"
